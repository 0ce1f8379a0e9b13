//! The results as one page that needs no script and no other file.

use std::fmt::{self, Write};

use super::times::{PERCENTILES, Times};
use super::{Report, Rounded};

const PLOT_LEFT: f64 = 52.0;
const PLOT_TOP: f64 = 12.0;
const PLOT_WIDTH: f64 = 820.0;
const PLOT_HEIGHT: f64 = 300.0;
const CURVE_POINTS: u32 = 400;

pub(crate) fn render(report: &Report) -> String {
    let mut page = String::new();
    write_page(&mut page, report).expect("writing to a string cannot fail");
    page
}

fn write_page(page: &mut String, report: &Report) -> fmt::Result {
    let title = format!("deltafan load test: {}", report.scenario_name());
    writeln!(page, "<!doctype html>\n<html lang=en>\n<meta charset=utf-8>")?;
    writeln!(page, "<meta name=viewport content='width=device-width, initial-scale=1'>")?;
    writeln!(page, "<title>{title}</title>\n<style>\n{}</style>", include_str!("page.css"))?;
    writeln!(page, "<h1>{title}</h1>\n<p>{}</p>", escape(&report.workload()))?;
    let class = if report.failure.is_some() { "missed" } else { "met" };
    writeln!(page, "<p class={class}>{}</p>", escape(&report.outcome()))?;
    if !report.deliveries.is_empty() {
        writeln!(
            page,
            "<h2>Convergence</h2>\n<p>The share of the edges that have a version, by time since its publish.</p>"
        )?;
        write_curves(page, &report.deliveries)?;
        write_percentiles(page, &report.deliveries)?;
    }
    writeln!(page, "<h2>Figures</h2>\n<table>\n<tr><th>measure<th class=number>value<th>target<th>")?;
    for figure in &report.figures {
        let [label, value, target, verdict] = figure.cells().map(|cell| escape(&cell));
        writeln!(page, "<tr><td>{label}<td class=number>{value}<td>{target}<td class='{verdict}'>{verdict}")?;
    }
    writeln!(page, "</table>\n<br>")?;
    report.notes.iter().try_for_each(|note| writeln!(page, "<p>{}</p>", escape(note)))
}

fn write_curves(page: &mut String, deliveries: &[(String, Times)]) -> fmt::Result {
    let longest_ms = deliveries.iter().map(|(_, times)| times.percentile_ms(100.0)).fold(0.001, f64::max);
    let step_ms = round_step(longest_ms / 8.0);
    let steps = (longest_ms / step_ms).ceil();
    let x = |ms: f64| PLOT_LEFT + PLOT_WIDTH * ms / (steps * step_ms);
    let y = |percent: f64| PLOT_TOP + PLOT_HEIGHT * (1.0 - percent / 100.0);
    let (right, bottom) = (PLOT_LEFT + PLOT_WIDTH, PLOT_TOP + PLOT_HEIGHT);
    writeln!(
        page,
        "<svg viewBox='0 0 {} {}' role=img aria-label='Convergence curves'>",
        right + 40.0,
        bottom + 30.0
    )?;
    for percent in [0.0, 25.0, 50.0, 75.0, 100.0] {
        let y = y(percent);
        writeln!(page, "<line x1={PLOT_LEFT} x2={right} y1={y} y2={y} />")?;
        writeln!(page, "<text x={} y={} text-anchor=end>{percent} %</text>", PLOT_LEFT - 8.0, y + 4.0)?;
    }
    for ms in (0..=steps as u32).map(|step| f64::from(step) * step_ms) {
        writeln!(
            page,
            "<text x={:.1} y={} text-anchor=middle>{} ms</text>",
            x(ms),
            bottom + 22.0,
            Rounded(ms)
        )?;
    }
    // In reverse, so that deltafan's curve lies on top.
    for (series, (_, times)) in deliveries.iter().enumerate().rev() {
        write!(page, "<polyline style='color:var(--series-{series})' points='")?;
        for percent in (0..=CURVE_POINTS).map(|point| 100.0 * f64::from(point) / f64::from(CURVE_POINTS)) {
            write!(page, "{:.1},{:.1} ", x(times.percentile_ms(percent)), y(percent))?;
        }
        writeln!(page, "' />")?;
    }
    writeln!(page, "</svg>")
}

fn write_percentiles(page: &mut String, deliveries: &[(String, Times)]) -> fmt::Result {
    write!(page, "<table>\n<tr><th>publish → an edge has it, ms")?;
    PERCENTILES.iter().try_for_each(|(name, _)| write!(page, "<th class=number>{name}"))?;
    for (series, (name, times)) in deliveries.iter().enumerate() {
        write!(
            page,
            "\n<tr><td><span class=swatch style='color:var(--series-{series})'></span>{}",
            escape(name)
        )?;
        for (_, percent) in PERCENTILES {
            write!(page, "<td class=number>{}", Rounded(times.percentile_ms(percent)))?;
        }
    }
    writeln!(page, "\n</table>")
}

/// The smallest of 1, 2 and 5 times a power of ten that is at least `rough`.
fn round_step(rough: f64) -> f64 {
    let power = 10f64.powf(rough.log10().floor());
    [1.0, 2.0, 5.0]
        .into_iter()
        .map(|factor| factor * power)
        .find(|step| *step >= rough)
        .unwrap_or(10.0 * power)
}

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}
