//! No damage to its cache stops a relay, or makes it serve what was not signed.
//!
//! An input is either a whole SQLite file, or the cells to put in a sound one: the trust, a channel's
//! name and record, and its keys and values.

use std::{fs, path::Path, sync::LazyLock};

use deltafan_blobs::BlobStores;
use deltafan_core::{Change, Content, Position, SignedPosition, Version};
use deltafan_link::{Trust, codec};
use deltafan_relay::cache::{CacheError, Database};
use rusqlite::{Connection, params};
use serde::Serialize;

use crate::{
    input::{frames, join, widened},
    scene::{KEY, channel},
};

const CA: &[u8] = b"ca";
const FILE_NAME: &str = "cache.db";

/// With small pages, so that few mutations fall in empty space.
static EMPTY_CACHE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let dir = tempfile::tempdir().expect("a directory");
    Database::open(dir.path(), CA, &BlobStores::default()).expect("a new cache");
    let path = dir.path().join(FILE_NAME);
    let shrink = "PRAGMA journal_mode = DELETE; PRAGMA page_size = 512; VACUUM";
    Connection::open(&path).and_then(|file| file.execute_batch(shrink)).expect("a sound cache");
    fs::read(path).expect("a readable cache")
});

fn write_cells(path: &Path, input: &[u8]) -> Option<()> {
    fs::write(path, &*EMPTY_CACHE).expect("a writable directory");
    let file = Connection::open(path).expect("a sound cache");
    let mut cells = frames(input);
    let (trust, name, record) = (cells.next()?, String::from_utf8_lossy(cells.next()?), cells.next()?);
    file.execute_batch("PRAGMA synchronous = OFF").ok()?;
    file.execute("INSERT INTO center VALUES (1, ?, ?)", params![CA, trust]).ok()?;
    file.execute("INSERT INTO channels VALUES (?, ?)", params![name, record]).ok()?;
    while let Some((key, value)) = cells.next().zip(cells.next()) {
        let key = String::from_utf8_lossy(key);
        file.execute("INSERT INTO entries VALUES (?, ?, ?)", params![name, key, value]).ok()?;
    }
    Some(())
}

pub fn run(input: &[u8]) -> bool {
    let dir = tempfile::tempdir().expect("a directory");
    if input.starts_with(b"SQLite") {
        fs::write(dir.path().join(FILE_NAME), input).expect("a writable directory");
    } else {
        write_cells(&dir.path().join(FILE_NAME), input);
    }
    let stored = match Database::open(dir.path(), CA, &BlobStores::default()) {
        Ok((_, stored)) => stored,
        Err(CacheError::Newer { .. }) => return false,
        Err(error) => panic!("damage stopped the relay: {error}"),
    };
    let keys = stored.trust.unwrap_or_default().keys;
    for view in &stored.views {
        let stable = view.stable.as_ref().expect("only stable versions are cached");
        assert_eq!(stable.content.digest(), stable.position().digest);
        assert!(stable.signed.is_vouched_for(&view.channel, &keys));
    }
    !stored.views.is_empty()
}

pub fn seeds() -> Vec<Vec<u8>> {
    #[derive(Serialize)]
    struct Record {
        stable: SignedPosition,
        deleted: bool,
        public: bool,
        erased_below: Version,
    }

    let entries = [("a", "one"), ("规则/b", "two")];
    let content =
        Content::from_changes(entries.map(|(key, value)| Change::put(key.parse().expect("a key"), value)));
    let position = Position { version: 3.into(), digest: content.digest() };
    let stable = SignedPosition::sign(std::slice::from_ref(&*KEY), &channel(), position, false);
    let record = Record { stable, deleted: false, public: true, erased_below: 2.into() };
    let trust = Trust { keys: vec![KEY.update_key()], revoked: std::sync::Arc::new(["token".into()].into()) };
    let head = [codec::encode(&trust), channel().as_str().into(), widened(&codec::encode(&record))];
    let cells =
        join(head.into_iter().chain(entries.into_iter().flat_map(|(key, value)| [key.into(), value.into()])));

    let dir = tempfile::tempdir().expect("a directory");
    write_cells(&dir.path().join(FILE_NAME), &cells).expect("the cells fit the schema");
    vec![fs::read(dir.path().join(FILE_NAME)).expect("a readable cache"), cells]
}
