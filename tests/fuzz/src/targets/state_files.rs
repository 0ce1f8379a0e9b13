//! The files that a client or an agent keeps: the local copy, the message cursor and the renewed token.
//!
//! An input's first byte picks the file. The rest is either the whole file, or its records, which get
//! true lengths and checksums here because no fuzzer would find them.

use std::fs;

use deltafan_client::{ChannelName, Client, Config, Error, LocalCopy, TokenSource};
use deltafan_core::cursor::Cursor;
use serde::de::{DeserializeOwned, IgnoredAny};
use sha2::{Digest, Sha256};

use crate::input::{frames, join, widened};

const COPY: &[u8] = include_bytes!("../../../../crates/deltafan-client/tests/fixtures/copy-format-1");
const CURSOR: &[u8] = include_bytes!("../../../../crates/deltafan-client/tests/fixtures/cursor-format-1");
const TOKEN: &[u8] = include_bytes!("../../../../crates/deltafan-client/tests/fixtures/token-format-1");
const FILES: [(&str, &[u8]); 3] = [("copy", COPY), ("cursor", CURSOR), ("token", TOKEN)];

fn records_of(file: &[u8]) -> Vec<&[u8]> {
    let title_bytes = 1 + file.iter().position(|byte| *byte == b'\n').expect("a title");
    let (mut rest, mut records) = (&file[title_bytes + 8..], Vec::new());
    while let Some((length, after)) = rest.split_first_chunk() {
        let (record, after) = after[32..].split_at(u64::from_be_bytes(*length) as usize);
        records.push(record);
        rest = after;
    }
    records
}

fn first_record<Record: DeserializeOwned>(file: &[u8]) -> Record {
    rmp_serde::from_slice(records_of(file)[0]).expect("a sound fixture")
}

fn sealed(kind: &str, records: &[u8]) -> Vec<u8> {
    let length = |bytes: &[u8]| (bytes.len() as u64).to_be_bytes();
    let seal = |record: &[u8]| [&length(record)[..], &Sha256::digest(record), record].concat();
    let body: Vec<u8> = frames(records).flat_map(seal).collect();
    [format!("deltafan {kind} 1\n").as_bytes(), &length(&body), &body].concat()
}

pub fn run(input: &[u8]) -> bool {
    let Some((number, rest)) = input.split_first() else { return false };
    let (kind, _) = FILES[usize::from(*number) % FILES.len()];
    let dir = tempfile::tempdir().expect("a directory");
    let file = if rest.starts_with(b"deltafan") { rest.to_vec() } else { sealed(kind, rest) };
    fs::write(dir.path().join(kind), file).expect("a writable directory");

    let (channel, ..): (ChannelName, IgnoredAny, IgnoredAny, IgnoredAny) = first_record(CURSOR);
    let opened = if kind == "copy" {
        LocalCopy::open(channel, dir.path().join(kind))
            .map(|copy| copy.applied().is_some_and(|applied| Cursor(0).next_due(&applied.content).is_some()))
    } else {
        // The runtime is never run, so the client dials nobody.
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().expect("a runtime");
        let _entered = runtime.enter();
        let (original, _): (String, String) = first_record(TOKEN);
        let mut config = Config::new(["http://relay.invalid"], TokenSource::Text(original));
        config.renewed_token_file = Some(dir.path().join("token"));
        let messages = Client::start(config).and_then(|client| client.messages(channel, dir.path()));
        messages.map(|messages| kind == "token" || messages.cursor() > 0)
    };
    match opened {
        Ok(is_whole) => is_whole,
        Err(Error::NewerFormat { .. }) => false,
        Err(error) => panic!("damage stopped the edge: {error}"),
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let seeds_of = |(number, (_, file)): (u8, (&str, &[u8]))| {
        [file.to_vec(), join(records_of(file).into_iter().map(widened))]
            .map(|rest| [vec![number], rest].concat())
    };
    (0..).zip(FILES).flat_map(seeds_of).collect()
}
