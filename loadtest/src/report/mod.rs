//! A run's results: figures beside their targets, and delivery times. One model, shown three ways.

pub(crate) mod html;
pub(crate) mod json;
pub(crate) mod table;
pub(crate) mod times;

use std::fmt;

use clap::ValueEnum;
use serde_json::Value;

use self::times::Times;
use crate::generator::orders::Faults;
use crate::options::Scenario;
use crate::run::Run;

pub(crate) struct Report {
    scenario: Scenario,
    edges: u32,
    relays: u32,
    scripted_relays: bool,
    channels: u32,
    generators: u32,
    cores: usize,
    one_core: bool,
    transports: String,
    tls: bool,
    payload_bytes: usize,
    pub(crate) faults: Faults,
    /// Why the run failed, if it did.
    pub(crate) failure: Option<String>,
    figures: Vec<Figure>,
    /// What only the JSON has room for, under keys like those of figures.
    details: Vec<(String, Value)>,
    /// From a publish until an edge had it, for deltafan and whatever it was compared with.
    deliveries: Vec<(String, Times)>,
    notes: Vec<String>,
}

pub(crate) struct Figure {
    /// Its place in the JSON; a dot opens an object.
    key: String,
    label: String,
    value: f64,
    unit: &'static str,
    target: Option<Target>,
}

#[derive(Clone, Copy)]
pub(crate) enum Bound {
    AtMost(f64),
    Below(f64),
    AtLeast(f64),
}

struct Target {
    bound: Bound,
    /// The size of run for which the target is stated; empty if it holds for any.
    stated_for: &'static str,
}

impl Report {
    pub(crate) fn new(run: &Run) -> Self {
        let options = &run.options;
        let mut report = Self {
            scenario: options.scenario(),
            edges: if options.has_scripted_fleet() { options.edges } else { options.simulated_edges() },
            scripted_relays: options.has_scripted_fleet(),
            relays: options.relays(),
            channels: options.channels(),
            generators: run.generators,
            cores: run.placement.others.len() + usize::from(options.one_core()),
            one_core: options.one_core(),
            transports: options.transports.to_string(),
            tls: options.tls || options.relay_urls.iter().any(|url| url.scheme() == "https"),
            payload_bytes: options.payload_bytes(),
            faults: Faults::default(),
            failure: None,
            figures: Vec::new(),
            details: Vec::new(),
            deliveries: Vec::new(),
            notes: Vec::new(),
        };
        if options.regions() > 0 {
            report.note(format!("The relays hang from {} regional relays.", options.regions()));
        }
        if cfg!(debug_assertions) {
            report.note("This is a debug build: it checks correctness, and its figures mean nothing.");
        }
        report
    }

    pub(crate) fn add(&mut self, key: &str, label: &str, value: f64, unit: &'static str) -> &mut Figure {
        self.figures.push_mut(Figure { key: key.into(), label: label.into(), value, unit, target: None })
    }

    pub(crate) fn add_detail(&mut self, key: &str, value: impl Into<Value>) {
        self.details.push((key.into(), value.into()));
    }

    pub(crate) fn add_delivery(&mut self, name: &str, times: Times) {
        self.deliveries.push((name.into(), times));
    }

    pub(crate) fn note(&mut self, note: impl Into<String>) {
        self.notes.push(note.into());
    }

    fn scenario_name(&self) -> String {
        self.scenario.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
    }

    /// The workload in one line.
    fn workload(&self) -> String {
        let count = |number: usize, noun: &str| {
            format!("{} {noun}{}", group_digits(&number.to_string()), if number == 1 { "" } else { "s" })
        };
        if self.scripted_relays {
            let (edges, relays) =
                (count(self.edges as usize, "edge"), count(self.relays as usize, "scripted relay"));
            return format!("{edges} without sockets, behind {relays}, {}", count(self.cores, "core"));
        }
        let has_fleet = self.edges > 0;
        let parts = [
            has_fleet.then(|| format!("{} on {}", count(self.edges as usize, "edge"), self.transports)),
            self.tls.then(|| "TLS".into()),
            Some(count(self.relays as usize, "relay") + if self.one_core { " on one core" } else { "" }),
            Some(count(self.channels as usize, "channel")),
            Some(format!("values of {}", count(self.payload_bytes, "byte"))),
            has_fleet.then(|| count(self.generators as usize, "generator")),
            Some(count(self.cores, "core")),
        ];
        parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
    }

    fn outcome(&self) -> String {
        match &self.failure {
            Some(cause) => format!("Failed: {cause}"),
            None => "Passed: no update was lost, repeated or wrong.".into(),
        }
    }
}

impl Figure {
    pub(crate) fn target(&mut self, bound: Bound, stated_for: &'static str) {
        self.target = Some(Target { bound, stated_for });
    }

    fn is_met(&self) -> Option<bool> {
        self.target.as_ref().map(|target| match target.bound {
            Bound::AtMost(limit) => self.value <= limit,
            Bound::Below(limit) => self.value < limit,
            Bound::AtLeast(limit) => self.value >= limit,
        })
    }

    /// Label, value, target and verdict, as people read them.
    fn cells(&self) -> [String; 4] {
        let with_unit = |value: f64| format!("{} {}", Rounded(value), self.unit).trim_end().to_owned();
        let target = self.target.as_ref().map(|Target { bound, stated_for }| {
            let (sign, limit) = match *bound {
                Bound::AtMost(limit) => ('≤', limit),
                Bound::Below(limit) => ('<', limit),
                Bound::AtLeast(limit) => ('≥', limit),
            };
            format!("{sign} {} {stated_for}", with_unit(limit)).trim_end().to_owned()
        });
        let verdict = self.is_met().map_or("", |met| if met { "met" } else { "missed" });
        [self.label.clone(), with_unit(self.value), target.unwrap_or_default(), verdict.into()]
    }
}

/// A measured value, without the digits that are noise.
struct Rounded(f64);

impl fmt::Display for Rounded {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self(value) = *self;
        if value >= 100.0 || value.fract() == 0.0 && value >= 0.0 {
            return formatter.write_str(&group_digits(&format!("{value:.0}")));
        }
        let decimals = match value.abs() {
            10.0.. => 1,
            0.1.. => 2,
            _ => 3,
        };
        write!(formatter, "{value:.decimals$}")
    }
}

fn group_digits(digits: &str) -> String {
    let groups: Vec<_> = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy).collect();
    groups.join(",")
}
