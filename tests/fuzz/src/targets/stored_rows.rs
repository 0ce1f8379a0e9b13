//! The center either refuses a store's rows or runs on them. A frame is one row: its table, scope,
//! key and value.

use deltafan_center::store::{Batch, MemoryRows, Row, Scan, Table};

use crate::{
    center::Center,
    input::{field, frames, join, take_field, widened},
    recording::{Recording, recordings},
    relay::Relay,
    scene::Event,
};

const TABLES: [Table; 10] = [
    Table::Channels,
    Table::Values,
    Table::Versions,
    Table::History,
    Table::Idempotency,
    Table::Outcomes,
    Table::Fingerprints,
    Table::Expiries,
    Table::Ledger,
    Table::Relays,
];

fn put(batch: &mut Batch, mut frame: &[u8]) -> Option<()> {
    let table = TABLES[usize::from(*frame.split_off_first()?) % TABLES.len()];
    let (scope, key) = (take_field(&mut frame)?, take_field(&mut frame)?);
    batch.put(table, str::from_utf8(scope).ok()?, key, frame.to_vec());
    Some(())
}

pub fn run(input: &[u8]) -> bool {
    use Event::*;

    let (mut batch, mut rows) = (Batch::new(), MemoryRows::default());
    let skipped = frames(input).filter(|frame| put(&mut batch, frame).is_none()).count();
    rows.apply(&batch);
    let Ok(mut center) = Center::start(rows) else { return false };
    let script = [ReadAll, Minute, RollBack, Message, Publish, ReadAll, Month];
    Recording::play(&mut center, &mut Relay::new(), &script);
    skipped == 0
}

fn frame(number: u8, table: Table, row: Row) -> Vec<u8> {
    let value = match (table, row.value.split_first()) {
        (Table::Values | Table::Fingerprints, _) | (_, None) => row.value.to_vec(),
        (_, Some((format, packed))) => [vec![*format], widened(packed)].concat(),
    };
    [vec![number], field(row.scope.as_bytes()), field(&row.key), value].concat()
}

pub fn seeds() -> Vec<Vec<u8>> {
    let seed = |recording: Recording| {
        join((0..).zip(TABLES).flat_map(|(number, table)| {
            recording.rows.scan_all(Scan::table(table)).into_iter().map(move |row| frame(number, table, row))
        }))
    };
    recordings().map(seed).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_expiry_on_a_channel_of_keys_does_not_keep_the_center_busy() {
        let table = TABLES.iter().position(|table| *table == Table::Expiries).unwrap() as u8;
        let expiry = [vec![table], field(b"waf"), field(&1_u64.to_be_bytes()), vec![1, 0]].concat();
        let seed = seeds().swap_remove(0);
        assert!(run(&join(frames(&seed).map(<[u8]>::to_vec).chain([expiry]))));
    }
}
