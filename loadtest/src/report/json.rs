//! The results for a program.

use serde_json::{Value, json};

use super::times::PERCENTILES;
use super::{Bound, Report};

pub(crate) fn render(report: &Report) -> Value {
    let mut root = json!({
        "scenario": report.scenario,
        "edges": report.edges,
        "relays": report.relays,
        "scripted_relays": report.scripted_relays,
        "channels": report.channels,
        "generators": report.generators,
        "cores": report.cores,
        "one_core": report.one_core,
        "transports": report.transports,
        "tls": report.tls,
        "payload_bytes": report.payload_bytes,
        "lost": report.faults.lost,
        "repeated": report.faults.repeated,
        "wrong": report.faults.wrong,
        "failure": report.failure,
        "notes": report.notes,
        "targets": {},
    });
    for figure in &report.figures {
        *place(&mut root, &figure.key) = number(figure.value);
        if let Some(target) = &figure.target {
            let (bound, limit) = match target.bound {
                Bound::AtMost(limit) => ("at_most", limit),
                Bound::Below(limit) => ("below", limit),
                Bound::AtLeast(limit) => ("at_least", limit),
            };
            root["targets"][&figure.key] = json!({ bound: number(limit), "met": figure.is_met() });
        }
    }
    for (key, value) in &report.details {
        *place(&mut root, key) = value.clone();
    }
    for (name, times) in &report.deliveries {
        for (percentile, percent) in PERCENTILES {
            root["delivery_ms"][name][percentile] = number(times.percentile_ms(percent));
        }
    }
    root
}

fn place<'a>(root: &'a mut Value, key: &str) -> &'a mut Value {
    key.split('.').fold(root, |object, name| &mut object[name])
}

/// Counts stay integers; the rest keep three decimals.
fn number(value: f64) -> Value {
    if value.fract() == 0.0 { json!(value as i64) } else { json!((value * 1e3).round() / 1e3) }
}
