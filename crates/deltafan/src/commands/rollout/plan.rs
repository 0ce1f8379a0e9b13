//! Reads a rollout's plan from flags, and describes one in words.

use std::str::FromStr;
use std::time::Duration;

use anyhow::Result;
use deltafan_api::{OnFailure, Plan, PlanError, Wave};
use deltafan_server::settings::parse_duration;
use humantime::format_duration;

use crate::commands::units::{one_of, parse_percent};
use crate::failure::WrongUsage;
use crate::terminal::text::one_line;

/// Waves separated by commas.
#[derive(Debug, Clone)]
pub(crate) struct Waves(Vec<Wave>);

impl FromStr for Waves {
    type Err = PlanError;

    fn from_str(text: &str) -> Result<Self, PlanError> {
        Wave::parse_list(text).map(Self)
    }
}

// A command that flattens these flags must also have an argument named `rollout`, which gives the waves.
#[derive(Debug, clap::Args)]
#[group(requires = "rollout", multiple = true)]
pub(crate) struct PlanFlags {
    /// Require a wave to stay healthy for this long once its gate is met. [default: 30s]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, help_heading = "Rollout")]
    bake: Option<Duration>,
    /// Require this percentage of a wave's edges to ack. [default: 95]
    #[arg(long, value_name = "PCT", value_parser = parse_percent, help_heading = "Rollout")]
    gate: Option<f64>,
    /// Fail a wave that has waited this long for acks. [default: 5m]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, help_heading = "Rollout")]
    wave_timeout: Option<Duration>,
    /// Do this when a wave fails. [default: rollback]
    #[arg(long, value_name = "ACTION", value_parser = one_of::<OnFailure>(&["rollback", "pause"]))]
    #[arg(help_heading = "Rollout")]
    on_failure: Option<OnFailure>,
}

impl PlanFlags {
    pub(crate) fn plan(&self, waves: Option<&Waves>) -> Result<Option<Plan>> {
        let Some(Waves(waves)) = waves else { return Ok(None) };
        let default = Plan::new(waves.clone());
        let plan = Plan {
            bake: self.bake.unwrap_or(default.bake),
            gate: self.gate.unwrap_or(default.gate),
            timeout: self.wave_timeout.unwrap_or(default.timeout),
            on_failure: self.on_failure.unwrap_or(default.on_failure),
            ..default
        };
        plan.validate().map_err(|error| WrongUsage(format!("this rollout cannot work: {error}")))?;
        Ok(Some(plan))
    }
}

pub(crate) fn describe_plan(plan: &Plan) -> String {
    let waves: Vec<String> = plan.waves.iter().map(|wave| one_line(&wave.to_string())).collect();
    let on_failure = match plan.on_failure {
        OnFailure::Rollback => "roll back",
        OnFailure::Pause => "pause",
    };
    let bake = format_duration(plan.bake);
    let timeout = format_duration(plan.timeout);
    format!(
        "{} (bake {bake}, gate {}%, wave timeout {timeout}; on failure, {on_failure})",
        waves.join(","),
        plan.gate
    )
}
