//! The time by which tokens and messages expire. It is the center's, since a relay's own clock may be years off.

use std::{
    path::{Path, PathBuf},
    time::{Duration, Instant, SystemTime, UNIX_EPOCH},
};

use deltafan_server::files;
use parking_lot::RwLock;
use rustix::time::{ClockId, clock_gettime};

const FILE: &str = "clock";
const SAVE_PERIOD: Duration = Duration::from_secs(600);
/// Clocks that differ by less than this agree.
const TOLERANCE_MS: u64 = 5000;

pub(crate) struct Clock {
    path: PathBuf,
    state: RwLock<State>,
}

struct State {
    /// Gives the time for tokens.
    known: Known,
    /// The reading that this process last wrote to the file.
    saved: Option<Reading>,
    /// Gives the time for messages.
    boot_times: BootTimes,
}

/// When this machine booted by the center's clock, in Unix milliseconds, as the center's last two messages put it.
///
/// A message that is read late, as happens in a relay that was frozen, gives a boot time that is too early. So the
/// later of the two boot times counts.
#[derive(Default)]
struct BootTimes {
    newest_ms: Option<u64>,
    previous_ms: Option<u64>,
}

impl BootTimes {
    fn note(&mut self, center_ms: u64, uptime_ms: u64) {
        self.previous_ms = self.newest_ms.replace(center_ms.saturating_sub(uptime_ms));
    }

    fn center_ms(&self, uptime_ms: u64) -> Option<u64> {
        Some(self.newest_ms.max(self.previous_ms)?.saturating_add(uptime_ms))
    }
}

/// What the relay knows of the center's clock.
enum Known {
    Nothing,
    /// An earlier process stored this reading. Any amount of time may have passed before this process `started`.
    Stored {
        reading: Reading,
        started: Instant,
    },
    /// The center told this process its time `at` this moment.
    Told {
        reading: Reading,
        at: Instant,
    },
}

/// What the center's clock and this machine's said at one moment, in Unix milliseconds.
#[derive(Clone, Copy)]
struct Reading {
    center_ms: u64,
    own_ms: u64,
}

impl Clock {
    pub(crate) fn open(data: &Path) -> Self {
        let path = data.join(FILE);
        let stored = std::fs::read_to_string(&path).ok().and_then(|text| Reading::parse(&text));
        let known =
            stored.map_or(Known::Nothing, |reading| Known::Stored { reading, started: Instant::now() });
        Self { path, state: RwLock::new(State { known, saved: None, boot_times: BootTimes::default() }) }
    }

    /// The time for tokens. After a restart without the center, it is the earliest time that is possible.
    pub(crate) fn now(&self) -> SystemTime {
        let ms = self.state.read().known.center_ms(own_ms(), Instant::now());
        UNIX_EPOCH.checked_add(Duration::from_millis(ms)).unwrap_or_else(SystemTime::now)
    }

    /// The time for messages, in Unix milliseconds. `None` until the center has told it to this process: a guess that
    /// is too early would let an expired command run.
    pub(crate) fn certain_ms(&self) -> Option<u64> {
        self.state.read().boot_times.center_ms(uptime_ms())
    }

    /// Takes the center's time. Call it within a tokio runtime, on which the file is written.
    pub(crate) fn set(&self, center_ms: u64) {
        let reading = Reading { center_ms, own_ms: own_ms() };
        let mut state = self.state.write();
        state.known = Known::Told { reading, at: Instant::now() };
        state.boot_times.note(center_ms, uptime_ms());
        let has_jumped = state
            .saved
            .is_none_or(|saved| saved.corrected(reading.own_ms).abs_diff(center_ms) > TOLERANCE_MS);
        let is_due = state
            .saved
            .is_some_and(|saved| Duration::from_millis(center_ms.abs_diff(saved.center_ms)) > SAVE_PERIOD);
        if !has_jumped && !is_due {
            return;
        }
        state.saved = Some(reading);
        drop(state);
        if has_jumped && center_ms.abs_diff(reading.own_ms) > TOLERANCE_MS {
            let ahead_seconds = (i128::from(reading.own_ms) - i128::from(center_ms)) / 1000;
            tracing::warn!(%ahead_seconds, "this machine's clock is not the center's; judging tokens by the center's");
        }
        let path = self.path.clone();
        tokio::task::spawn_blocking(move || {
            if let Err(error) =
                files::write_atomically(&path, format!("{center_ms} {}\n", reading.own_ms).as_bytes())
            {
                tracing::warn!(%error, "cannot keep the center's time for a restart");
            }
        });
    }
}

impl Known {
    fn center_ms(&self, own_ms: u64, now: Instant) -> u64 {
        match *self {
            Self::Nothing => own_ms,
            Self::Told { reading, at } => reading.after(now.saturating_duration_since(at)),
            // This machine's clock may be as wrong as it was, may have been set right since, or may have started again
            // from 1970. Take the earliest guess that is not before the stored time.
            Self::Stored { reading, started } => {
                let at_least = reading.after(now.saturating_duration_since(started));
                let guesses = [own_ms, reading.corrected(own_ms)];
                let possible = guesses.into_iter().filter(|ms| ms.saturating_add(TOLERANCE_MS) >= at_least);
                possible.min().unwrap_or(0).max(at_least)
            }
        }
    }
}

impl Reading {
    fn parse(text: &str) -> Option<Self> {
        let (center, own) = text.trim().split_once(' ')?;
        Some(Self { center_ms: center.parse().ok()?, own_ms: own.parse().ok()? })
    }

    fn after(self, time: Duration) -> u64 {
        self.center_ms.saturating_add(time.as_millis() as u64)
    }

    /// The center's time when this machine's is `own_ms`, if the two clocks still differ as they did.
    fn corrected(self, own_ms: u64) -> u64 {
        own_ms.saturating_add(self.center_ms).saturating_sub(self.own_ms)
    }
}

fn own_ms() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as u64
}

/// The time since this machine booted. Unlike [`Instant`], it goes on while the machine is suspended.
fn uptime_ms() -> u64 {
    Duration::try_from(clock_gettime(ClockId::Boottime)).unwrap_or_default().as_millis() as u64
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR: u64 = 3_600_000;
    const TODAY: u64 = 500_000 * HOUR;
    const AHEAD: u64 = TODAY + 26_000 * HOUR;

    #[test]
    fn told_time_runs_on_whatever_the_own_clock_does() {
        let at = Instant::now();
        let known = Known::Told { reading: Reading { center_ms: TODAY, own_ms: TODAY }, at };
        for own_ms in [0, TODAY, AHEAD] {
            assert_eq!(known.center_ms(own_ms, at + Duration::from_millis(HOUR)), TODAY + HOUR);
        }
    }

    #[test]
    fn time_for_messages_goes_back_only_when_the_center_says_so_twice() {
        let mut times = BootTimes::default();
        assert_eq!(times.center_ms(HOUR), None);
        times.note(TODAY, HOUR);
        times.note(TODAY, 2 * HOUR);
        assert_eq!(times.center_ms(2 * HOUR), Some(TODAY + HOUR));
        times.note(TODAY + HOUR, 3 * HOUR);
        assert_eq!(times.center_ms(3 * HOUR), Some(TODAY + HOUR));
    }

    #[test]
    fn restart_without_the_center_takes_the_earliest_time_that_fits() {
        let started = Instant::now();
        // This machine's clock, what it said when the time was stored, what it says an hour later, and the result.
        let an_hour_later = [
            ("right", TODAY, TODAY + HOUR, TODAY + HOUR),
            ("still ahead", AHEAD, AHEAD + HOUR, TODAY + HOUR),
            ("still behind", HOUR, 2 * HOUR, TODAY + HOUR),
            ("was ahead, and has been set", AHEAD, TODAY + HOUR, TODAY + HOUR),
            ("was behind, and has been set", HOUR, TODAY + HOUR, TODAY + HOUR),
            ("has started again from 1970", TODAY, 0, TODAY),
        ];
        for (clock, own_ms, own_ms_now, expected) in an_hour_later {
            let known = Known::Stored { reading: Reading { center_ms: TODAY, own_ms }, started };
            assert_eq!(known.center_ms(own_ms_now, started), expected, "{clock}");
        }
    }
}
