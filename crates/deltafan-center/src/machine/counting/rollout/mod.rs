//! Releasing a version in waves. Tallies from the ledger go in, and a decision comes out.
//!
//! A [`Rollout`] is part of its channel's record, so each step is durable before any relay hears of it.
//! [`Waves`] holds what is not stored, such as the present wave's timers. After a restart the bake therefore
//! starts afresh.
//!
//! `sizing` decides whom a wave admits, `tally` counts those edges, and `gate` decides whether the wave
//! passes.

mod churn;
mod gate;
mod progress;
mod record;
mod sizing;
mod spread;
mod tally;
mod waves;

pub(crate) use self::gate::Decision;
pub(crate) use self::progress::describe;
pub(crate) use self::record::{PassedBy, Rollout};
pub(crate) use self::sizing::forecast;
pub(crate) use self::tally::reaches;
pub(crate) use self::waves::Waves;
