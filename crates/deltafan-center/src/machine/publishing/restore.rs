//! The mark that a restore leaves in the store. A center that finds it listens to its relays first, and skips numbers.
//!
//! The versions and messages that came after the backup are lost, but the fleet still knows their numbers. New numbers
//! therefore start from the time in microseconds. No channel counts that fast, so they are above all that any history
//! has used, even one that began with the same backup.

use std::time::{Duration, Instant, SystemTime};

use deltafan_core::Version;
use serde::{Deserialize, Serialize};

use crate::machine::delivering::relays::Relays;
use crate::machine::publishing::log::Record;
use crate::machine::running::time::{Now, WallMs};
use crate::rows;
use crate::store::{Batch, MemoryRows, Row, Scan, Table};

/// Long enough for a relay that is running to join again. The center cannot wait for them by name, since the
/// backup lacks the relays that were added after it.
const SHORTEST_LISTENING: Duration = Duration::from_secs(5);

/// What the store says of its last restore. The default is that of a store which has had none.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct RestoreMark {
    /// Every new version and message gets a number above this.
    pub(crate) floor: Version,
}

/// The time after a restore in which the relays say what it has lost. Meanwhile the center writes no version, sends no
/// content and takes no call.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Listening {
    at_least_until: Instant,
}

impl Listening {
    pub(crate) fn begin(now: Now) -> Self {
        Self { at_least_until: now.after(SHORTEST_LISTENING) }
    }

    pub(crate) fn is_over(self, relays: &Relays, now: Now) -> bool {
        self.at_least_until <= now.instant && !relays.are_known_ones_returning(now.instant)
    }

    pub(crate) fn deadline(self, relays: &Relays, now: Now) -> Option<Instant> {
        if now.instant < self.at_least_until { Some(self.at_least_until) } else { relays.return_deadline() }
    }
}

/// Makes the mark for a store, from its rows.
#[derive(Debug, Default)]
pub(crate) struct RestoreMarker {
    highest: u64,
}

impl RestoreMarker {
    /// The tables that it must be shown.
    pub(crate) const TABLES: [Table; 2] = [Table::Channels, Table::Restore];

    /// Takes some rows of any table. One that is damaged is left for the center to refuse.
    pub(crate) fn read(&mut self, table_number: u8, found: &[Row]) {
        for row in found {
            let number = if table_number == Table::Channels.number() {
                rows::decode(&row.value).map_or(0, |record: Record| record.highest_number())
            } else if table_number == Table::Restore.number() {
                rows::decode(&row.value).map_or(0, |earlier: RestoreMark| earlier.floor.get())
            } else {
                return;
            };
            self.highest = self.highest.max(number);
        }
    }

    /// The one row of [`Table::Restore`].
    pub(crate) fn into_row(self, now: SystemTime) -> Row {
        let at = WallMs::from(deltafan_api::Timestamp(now));
        let mark = RestoreMark { floor: unused_number(self.highest, at) };
        Row { scope: String::new(), key: Vec::new(), value: rows::encode(&mark) }
    }

    pub(crate) fn into_batch(self, now: SystemTime) -> Batch {
        let row = self.into_row(now);
        let mut batch = Batch::new();
        batch.put(Table::Restore, &row.scope, row.key, row.value);
        batch
    }
}

/// Does to rows in memory what `deltafan restore` does to those of a backup, at the time `now`.
pub fn mark_restored(rows: &mut MemoryRows, now: SystemTime) {
    let mut marker = RestoreMarker::default();
    for table in RestoreMarker::TABLES {
        marker.read(table.number(), &rows.scan_all(Scan::table(table)));
    }
    rows.apply(&marker.into_batch(now));
}

/// A number that no history has reached. `highest` is the highest that the center knows of.
pub(crate) fn unused_number(highest: u64, now: WallMs) -> Version {
    // A clock that is centuries ahead must not use up the numbers.
    let clock = now.0.saturating_mul(1000).min(Version::MAX.get() / 2);
    if clock > highest {
        return Version::new(clock).unwrap_or(Version::MAX);
    }
    // The numbers are ahead of the clock, so some clock is or was wrong. Jump past them, and add a part of the clock so
    // that two restores of one backup still get different numbers.
    Version::new(highest.saturating_add(Version::JUMP + clock % Version::JUMP)).unwrap_or(Version::MAX)
}
