//! The grammar of rollout plans, and the checks that need no knowledge of the fleet.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use deltafan_core::{Labels, Region};
use serde::{Deserialize, Serialize};
use utoipa::openapi::{ObjectBuilder, RefOr, Schema, Type};
use utoipa::{PartialSchema, ToSchema};

/// The most waves in a plan.
pub const MAX_WAVES: usize = 32;

/// The longest bake or timeout.
pub const MAX_WAVE_TIME: Duration = Duration::from_secs(30 * 24 * 60 * 60);

const MILLION: u32 = 1_000_000;
const MILLIONTHS_PER_PERCENT: f64 = 10_000.0;

/// Why a plan can never work.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum PlanError {
    /// A wave is not a label, a region or a share.
    #[error("{0:?} is not a wave: write a label (env=canary), a region (region=eu) or a share (10%)")]
    BadWave(String),
    /// A share is out of range.
    #[error("the share {0:?} must be a number from 0.0001% to 100%")]
    BadShare(String),
    /// There are no waves, or too many.
    #[error("a plan needs from 1 to {MAX_WAVES} waves, not {0}")]
    WaveCount(usize),
    /// A share does not exceed the one before.
    #[error("shares must rise, as each counts the edges reached by then, but {later} follows {earlier}")]
    FallingShare {
        /// The share that comes first.
        earlier: Share,
        /// The share that fails to exceed it.
        later: Share,
    },
    /// A label or region is named twice.
    #[error("the wave {0} appears twice")]
    Repeated(Wave),
    /// A wave follows 100%.
    #[error("the wave {0} follows 100%, which leaves it nobody")]
    AfterEveryone(Wave),
    /// The plan ends on a share short of the whole fleet.
    #[error("the last wave admits everyone, so {0} cannot stand alone: add a wave of 100%")]
    Unfinished(Wave),
    /// The gate is out of range.
    #[error("the gate is the percentage of a wave that must ack: above 0 and at most 100, not {0}")]
    BadGate(f64),
    /// The bake or timeout is out of range.
    #[error("bake and timeout may be at most 30d, and timeout must be above zero")]
    BadTime,
}

/// A share of the online edges, exact to one in a million.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Share {
    per_million: u32,
}

impl Share {
    /// 100%.
    pub const EVERYONE: Self = Self { per_million: MILLION };

    /// This share of `edges`, rounded up.
    pub fn of(self, edges: u64) -> u64 {
        (u128::from(edges) * u128::from(self.per_million)).div_ceil(u128::from(MILLION)) as u64
    }
}

impl fmt::Display for Share {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}%", f64::from(self.per_million) / MILLIONTHS_PER_PERCENT)
    }
}

/// The edges that one step of a rollout admits: `env=canary`, `region=eu` or `10%`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Wave {
    /// The edges with this label.
    Label {
        /// The label's name.
        key: String,
        /// The label's value.
        value: String,
    },
    /// The edges behind the relays of this region.
    Region(Region),
    /// As many more as it takes to have reached this share of the online edges.
    Share(Share),
}

impl Wave {
    /// Parses waves separated by commas, as in `env=canary,1%,10%,100%`.
    pub fn parse_list(text: &str) -> Result<Vec<Self>, PlanError> {
        text.split(',').map(str::parse).collect()
    }
}

impl FromStr for Wave {
    type Err = PlanError;

    fn from_str(text: &str) -> Result<Self, PlanError> {
        let text = text.trim();
        let bad_wave = || PlanError::BadWave(text.to_owned());
        if let Some((key, value)) = text.split_once('=') {
            let key = key.trim();
            let value = value.trim();
            if key == "region" {
                return value.parse().map(Self::Region).map_err(|_| bad_wave());
            }
            if value.is_empty() || Labels::from_pairs([(key, value)]).is_err() {
                return Err(bad_wave());
            }
            return Ok(Self::Label { key: key.to_owned(), value: value.to_owned() });
        }
        let percent = text.strip_suffix('%').ok_or_else(bad_wave)?;
        match percent.trim_end().parse::<f64>() {
            Ok(percent) if (0.0001..=100.0).contains(&percent) => {
                Ok(Self::Share(Share { per_million: (percent * MILLIONTHS_PER_PERCENT).round() as u32 }))
            }
            _ => Err(PlanError::BadShare(text.to_owned())),
        }
    }
}

impl fmt::Display for Wave {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Label { key, value } => write!(formatter, "{key}={value}"),
            Self::Region(region) => write!(formatter, "region={region}"),
            Self::Share(share) => share.fmt(formatter),
        }
    }
}

impl TryFrom<String> for Wave {
    type Error = PlanError;

    fn try_from(text: String) -> Result<Self, PlanError> {
        text.parse()
    }
}

impl From<Wave> for String {
    fn from(wave: Wave) -> Self {
        wave.to_string()
    }
}

impl PartialSchema for Wave {
    fn schema() -> RefOr<Schema> {
        ObjectBuilder::new()
            .schema_type(Type::String)
            .description(Some("A label (`env=canary`), a region (`region=eu`) or a share (`10%`)."))
            .examples(["100%"])
            .into()
    }
}

impl ToSchema for Wave {}

/// What a failed wave leads to.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum OnFailure {
    /// The earlier content is published as the next version.
    #[default]
    Rollback,
    /// Nobody new is admitted until a person promotes or aborts.
    Pause,
}

/// How to release a version in waves. Call [`Plan::validate`] before acting on one.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Plan {
    /// In order. The last admits everyone.
    #[schema(min_items = 1, max_items = 32)]
    pub waves: Vec<Wave>,
    /// How long a wave must stay healthy once its gate is met.
    #[serde(default = "default_bake", with = "humantime_serde")]
    #[schema(value_type = String, default = "30s")]
    pub bake: Duration,
    /// How long a wave may wait for acks before it fails.
    #[serde(default = "default_timeout", with = "humantime_serde")]
    #[schema(value_type = String, default = "5m")]
    pub timeout: Duration,
    /// The percentage of a wave's edges that must ack.
    #[serde(default = "default_gate")]
    #[schema(default = 95, exclusive_minimum = 0, maximum = 100)]
    pub gate: f64,
    /// What a failed wave leads to.
    #[serde(default)]
    pub on_failure: OnFailure,
}

fn default_bake() -> Duration {
    Duration::from_secs(30)
}

fn default_timeout() -> Duration {
    Duration::from_secs(5 * 60)
}

fn default_gate() -> f64 {
    95.0
}

impl Plan {
    /// A plan of these waves, with the default bake, timeout, gate and response to failure.
    pub fn new(waves: Vec<Wave>) -> Self {
        Self {
            waves,
            bake: default_bake(),
            timeout: default_timeout(),
            gate: default_gate(),
            on_failure: OnFailure::default(),
        }
    }

    /// Whether this plan is at least as careful as `policy`. Its waves must be the same, because any others
    /// could admit more edges sooner.
    pub fn honours(&self, policy: &Self) -> bool {
        self.waves == policy.waves
            && self.bake >= policy.bake
            && self.gate >= policy.gate
            && self.timeout <= policy.timeout
            && (self.on_failure == policy.on_failure || self.on_failure == OnFailure::Rollback)
    }

    /// Refuses a plan that cannot work on any fleet.
    pub fn validate(&self) -> Result<(), PlanError> {
        if !(1..=MAX_WAVES).contains(&self.waves.len()) {
            return Err(PlanError::WaveCount(self.waves.len()));
        }
        if !(self.gate > 0.0 && self.gate <= 100.0) {
            return Err(PlanError::BadGate(self.gate));
        }
        if self.timeout.is_zero() || self.timeout.max(self.bake) > MAX_WAVE_TIME {
            return Err(PlanError::BadTime);
        }
        let mut last_share = None;
        for (index, wave) in self.waves.iter().enumerate() {
            match (wave, last_share) {
                (&Wave::Share(later), Some(earlier)) if later <= earlier => {
                    return Err(PlanError::FallingShare { earlier, later });
                }
                (&Wave::Share(share), _) => last_share = Some(share),
                (_, Some(Share::EVERYONE)) => return Err(PlanError::AfterEveryone(wave.clone())),
                _ if self.waves[..index].contains(wave) => return Err(PlanError::Repeated(wave.clone())),
                _ => {}
            }
        }
        // The last wave admits everyone, so a lone `10%` would send the version to the whole fleet with no gate.
        match &self.waves[..] {
            [last @ Wave::Share(share)] if *share != Share::EVERYONE => {
                Err(PlanError::Unfinished(last.clone()))
            }
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(waves: &str) -> Result<(), PlanError> {
        Plan::new(Wave::parse_list(waves)?).validate()
    }

    #[test]
    fn waves_print_as_they_were_written() {
        for text in ["env=canary", "region=eu", "0.5%", "0.0001%", "33.3333%", "100%"] {
            assert_eq!(text.parse::<Wave>().unwrap().to_string(), text);
        }
        assert_eq!(check("env=canary, region=eu ,1%,10%,100%"), Ok(()));
    }

    #[test]
    fn plans_that_cannot_work_name_their_fault() {
        assert!(matches!(check("10%,1%,100%"), Err(PlanError::FallingShare { .. })));
        assert!(matches!(check("10,100%"), Err(PlanError::BadWave(_))));
        assert!(matches!(check("1%,,100%"), Err(PlanError::BadWave(_))));
        assert!(matches!(check("env=,100%"), Err(PlanError::BadWave(_))));
        assert!(matches!(check("a=b,a=b,100%"), Err(PlanError::Repeated(_))));
        assert!(matches!(check("100%,a=b"), Err(PlanError::AfterEveryone(_))));
        assert!(matches!(check("10%"), Err(PlanError::Unfinished(_))));
        assert_eq!(check("1%,10%"), Ok(()));
        for share in ["0%", "101%", "1O%", "NaN%", "-1%"] {
            assert!(matches!(check(share), Err(PlanError::BadShare(_))), "{share}");
        }
        for gate in [0.0, 100.1, f64::NAN] {
            let plan = Plan { gate, ..Plan::new(vec![Wave::Share(Share::EVERYONE)]) };
            assert!(matches!(plan.validate(), Err(PlanError::BadGate(_))));
        }
    }

    #[test]
    fn a_share_rounds_up_without_float_error() {
        let Ok(Wave::Share(share)) = "7%".parse() else { panic!("7% is a share") };
        assert_eq!([0, 1, 100, 101].map(|edges| share.of(edges)), [0, 1, 7, 8]);
    }

    #[test]
    fn a_misspelt_field_is_refused() {
        let error = serde_json::from_str::<Plan>(r#"{"waves":["100%"],"bak":"1s"}"#).unwrap_err();
        assert!(error.to_string().contains("bak"));
    }
}
