//! Releasing a version in waves. Tallies from the ledger go in; a decision comes out.
//!
//! A [`Rollout`] is part of its channel's record, so each step is durable before any relay hears of it.
//! [`Waves`] is what is not stored: who is in which wave, and the present wave's clocks. After a restart
//! that is worked out again, and the bake starts afresh.

mod audience;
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
pub(crate) use self::tally::{is_out_of_touch, reaches};
pub(crate) use self::waves::{WaveTerms, Waves, place};
