//! Releasing a version in waves. Tallies from the ledger go in; a decision comes out.
//!
//! A [`Rollout`] is part of its channel's record, so each step is durable before any relay hears of it.
//! [`Waves`] is what is not stored: the present wave's clocks. After a restart the bake starts afresh.

mod audience;
mod churn;
mod gate;
mod progress;
mod record;
mod spread;
mod tally;
mod waves;

pub(crate) use self::audience::forecast;
pub(crate) use self::gate::Decision;
pub(crate) use self::progress::describe;
pub(crate) use self::record::Rollout;
pub(crate) use self::tally::reaches;
pub(crate) use self::waves::Waves;
