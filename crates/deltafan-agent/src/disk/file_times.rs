//! The modification times of the files that the agent puts in place.
//!
//! Many services reload a file only if its time is later than that of the one that they have loaded, and some compare
//! whole seconds. So every file is given a later time than the one that it replaces, also when an old file returns.

use std::fs;
use std::io;
use std::path::Path;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rustix::fs::{AtFlags, CWD, Timespec, Timestamps, UTIME_OMIT, utimensat};

/// How far a file's time may be ahead of the clock. Without a limit, the time of a file that changes many times a second
/// would run ever further ahead.
const MOST_AHEAD: Duration = Duration::from_secs(3);

/// The time for a file that is to take the place of whatever is at `replaced`.
pub(super) fn later_than(replaced: &Path) -> SystemTime {
    let now = SystemTime::now();
    match fs::symlink_metadata(replaced).and_then(|found| found.modified()) {
        Ok(replaced) => successor(replaced, now),
        Err(_) => now,
    }
}

/// A time in a later second than `replaced`, or if that would be too far ahead, a time just after it.
fn successor(replaced: SystemTime, now: SystemTime) -> SystemTime {
    let whole_seconds = replaced.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
    let Some(next_second) = UNIX_EPOCH.checked_add(Duration::from_secs(whole_seconds + 1)) else {
        return now;
    };
    if next_second <= now + MOST_AHEAD { next_second.max(now) } else { replaced + Duration::from_micros(1) }
}

/// Sets a file's time. This follows no link, and needs no right to read the file.
pub(super) fn set_modified(path: &Path, time: SystemTime) -> io::Result<()> {
    let since_epoch = time.duration_since(UNIX_EPOCH).unwrap_or_default();
    let times = Timestamps {
        last_access: Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT },
        last_modification: Timespec::try_from(since_epoch).map_err(io::Error::other)?,
    };
    Ok(utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(ms: u64) -> SystemTime {
        UNIX_EPOCH + Duration::from_millis(ms)
    }

    #[test]
    fn a_file_gets_the_present_time_unless_that_is_not_in_a_later_second() {
        assert_eq!(successor(at(9_900), at(10_200)), at(10_200));
        assert_eq!(successor(at(10_100), at(10_200)), at(11_000));
    }

    #[test]
    fn times_always_grow_and_do_not_run_away_from_the_clock() {
        let mut time = at(10_000);
        for now in (10_000..20_000).step_by(10).map(at) {
            let next = successor(time, now);
            assert!(time < next && next < now + MOST_AHEAD + Duration::from_millis(1));
            time = next;
        }
        assert!(successor(time, at(0)) > time, "the clock was set back");
    }
}
