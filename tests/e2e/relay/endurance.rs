//! Publishing far past what history keeps.

use std::{fs, path::Path};

use serde_json::json;

use crate::fleet::*;

const VALUE_BYTES: u64 = 256 << 10;
const VERSIONS_TO_WARM_UP: u64 = 50;
const VERSIONS_MEASURED: u64 = 150;

fn memory_bytes(server: &Server) -> u64 {
    server.memory_bytes("RssAnon")
}

fn disk_bytes(dir: &Path) -> u64 {
    fs::read_dir(dir).unwrap().filter_map(|entry| entry.ok()?.metadata().ok()).map(|file| file.len()).sum()
}

#[tokio::test]
async fn memory_and_disk_level_off_once_history_is_full() {
    let fleet = Fleet::builder()
        .center_flags(&["--history-versions", "8"])
        .relay_flags(&["--history", "8"])
        .start(1)
        .await;
    // It stays subscribed and never reads, so it must not keep the versions that it misses alive.
    let _stuck = fleet.subscribed(0, "stuck", "waf").await;
    let mut edge = fleet.subscribed(0, "e", "waf").await;
    let (center, relay) = (&fleet.center, &fleet.relays[0]);
    let usage = || {
        [
            memory_bytes(center),
            disk_bytes(center.data_dir()),
            memory_bytes(relay),
            disk_bytes(relay.data_dir()),
        ]
    };

    let mut warm = usage();
    for version in 1..=VERSIONS_TO_WARM_UP + VERSIONS_MEASURED {
        let value = vec![b'a' + (version % 26) as u8; VALUE_BYTES as usize];
        fleet.api().put("/v1/channels/waf/keys/k", value).await.expect(201);
        edge.update_to(version).await;
        edge.ack("waf", version).await;
        if version == VERSIONS_TO_WARM_UP {
            warm = usage();
        }
    }
    fleet.status_becomes("waf", json!({"acked": 1})).await;

    // Whatever kept every version would grow by all that was published, and so by twice this.
    let slack = VERSIONS_MEASURED * VALUE_BYTES / 2;
    let names = ["the center's memory", "the center's disk", "the relay's memory", "the relay's disk"];
    for ((name, before), after) in names.into_iter().zip(warm).zip(usage()) {
        assert!(after < before + slack, "{name} grew from {before} to {after} bytes");
    }
}
