//! Time, as the center is told it.

use std::time::{Duration, Instant, SystemTime};

use deltafan_api::Timestamp;
use serde::{Deserialize, Serialize};

/// Waits are cut to this, so that adding one to an [`Instant`] cannot overflow.
const LONGEST_WAIT: Duration = Duration::from_secs(100 * 365 * 24 * 60 * 60);

/// One moment on both clocks.
#[derive(Debug, Clone, Copy)]
pub struct Now {
    /// For timeouts. It never goes back.
    pub instant: Instant,
    /// For what is recorded, and for what must outlast a restart. It may jump.
    pub wall: SystemTime,
}

/// Milliseconds of the wall clock since 1970.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct WallMs(pub(crate) u64);

impl Now {
    /// Reads the clocks. Only the shell may call this, because the machine is always told the time.
    pub(crate) fn read() -> Self {
        Self { instant: Instant::now(), wall: SystemTime::now() }
    }

    pub(crate) fn wall_ms(self) -> WallMs {
        Timestamp(self.wall).into()
    }

    pub(crate) fn after(self, wait: Duration) -> Instant {
        later(self.instant, wait)
    }

    /// When the wall clock will show `moment`, if it does not jump.
    pub(crate) fn instant_of(self, moment: WallMs) -> Instant {
        self.after(moment.since(self.wall_ms()))
    }

    pub(crate) fn has_reached(self, deadline: Option<Instant>) -> bool {
        deadline.is_some_and(|deadline| deadline <= self.instant)
    }
}

impl WallMs {
    pub(crate) fn after(self, wait: Duration) -> Self {
        Self(self.0.saturating_add(u64::try_from(wait.as_millis()).unwrap_or(u64::MAX)))
    }

    pub(crate) fn since(self, earlier: Self) -> Duration {
        Duration::from_millis(self.0.saturating_sub(earlier.0))
    }
}

impl From<Timestamp> for WallMs {
    fn from(Timestamp(moment): Timestamp) -> Self {
        Self::default().after(moment.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default())
    }
}

impl From<WallMs> for Timestamp {
    fn from(moment: WallMs) -> Self {
        Self(SystemTime::UNIX_EPOCH + Duration::from_millis(moment.0))
    }
}

pub(crate) fn later(start: Instant, wait: Duration) -> Instant {
    start + wait.min(LONGEST_WAIT)
}

pub(crate) fn earliest(deadlines: impl IntoIterator<Item = Option<Instant>>) -> Option<Instant> {
    deadlines.into_iter().flatten().min()
}
