//! A really full file system under the center, a relay and an agent.
//!
//! Each test runs itself again in a mount namespace of its own, where it may mount a small tmpfs and where
//! no mount can outlive it.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use serde_json::json;

use crate::fleet::*;

const VALUE_BYTES: usize = 200_000;

struct SmallDisk(PathBuf);

impl SmallDisk {
    /// Moves `dir`, with what it holds, onto a file system of 16 MiB.
    async fn under(dir: impl AsRef<Path>) -> Self {
        let dir = dir.as_ref();
        let files = read_tree(dir);
        fs::create_dir_all(dir).unwrap();
        Run::of(command("mount", &["-t", "tmpfs", "-o", "size=16m", "small", dir.to_str().unwrap()]))
            .await
            .ok();
        write_tree(dir, &files.iter().map(|(name, bytes)| (name.as_str(), bytes)).collect::<Vec<_>>());
        Self(dir.to_owned())
    }

    fn fill(&self) {
        let error = io::copy(&mut io::repeat(1), &mut File::create(self.0.join("ballast")).unwrap());
        assert_eq!(error.unwrap_err().kind(), ErrorKind::StorageFull);
    }

    fn free(&self) {
        fs::remove_file(self.0.join("ballast")).unwrap();
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        let _ = command("umount", &["--lazy"]).arg(&self.0).status();
    }
}

fn value(letter: char) -> String {
    letter.to_string().repeat(VALUE_BYTES)
}

#[tokio::test]
async fn center_refuses_publishes_loses_none_and_recovers() {
    as_root_of_own_mounts(async {
        let mut fleet = Fleet::start(1).await;
        fleet.center.terminate().await;
        let disk = SmallDisk::under(fleet.center.data_dir()).await;
        fleet.center.restart().await;
        fleet.center.ready().await;
        let _agent = fleet.agent(&[0], "edge-1", "waf", &[]);
        fleet.put("waf", "before", &value('a')).await;
        fleet.status_becomes("waf", json!({"acked": 1})).await;

        disk.fill();
        let refusal = fleet.api().put("/v1/channels/waf/keys/refused", value('b')).await.expect(503).text();
        assert!(refusal.contains("full"), "{refusal}");
        let pulled = fleet.relay_api(0).get("/v1/channels/waf/updates?since=0").await;
        assert_eq!(pulled.expect(200).json()["version"], 1);

        disk.free();
        let publish = async || fleet.api().put("/v1/channels/waf/keys/after", value('c')).await.status == 201;
        eventually("the center takes publishes again", publish).await;
        fleet.center.restart().await;
        fleet.status_becomes("waf", json!({"version": 2, "acked": 1})).await;
        let expected = [("after".to_owned(), value('c').into()), ("before".to_owned(), value('a').into())];
        assert!(read_tree(fleet.path("edge-1")) == expected.into());
    })
    .await;
}

#[tokio::test]
async fn center_counts_new_edges_while_their_events_cannot_be_stored_and_stores_both_later() {
    as_root_of_own_mounts(async {
        let mut fleet = Fleet::builder().center_flags(&["--drain", "20s"]).start(0).await;
        fleet.center.terminate().await;
        let disk = SmallDisk::under(fleet.center.data_dir()).await;
        fleet.center.restart().await;
        fleet.center.ready().await;
        let version = fleet.put("waf", "rule", "deny").await;

        disk.fill();
        // The store's log may have room for a few more small writes.
        let is_refused = async || {
            fleet.api().put("/v1/channels/other/keys/key", fastrand::u64(..).to_string()).await.status == 503
        };
        eventually("the center refuses publishes", is_refused).await;
        fleet.add_relay("r0", &[]).await;
        let mut edge = fleet.subscribed(0, "edge-1", "waf").await;
        edge.update_to(version).await;
        edge.ack("waf", version).await;
        fleet.status_becomes("waf", json!({"acked": 1})).await;
        assert!(fleet.events("relay.joined").await.is_empty(), "the store still takes writes");

        disk.free();
        fleet.event("relay.joined").await;
        fleet.relays[0].kill();
        fleet.center.terminate().await;
        fleet.center.restart().await;
        fleet.status_becomes("waf", json!({"acked": 1})).await;
    })
    .await;
}

#[tokio::test]
async fn relay_serves_from_memory_and_writes_its_cache_later() {
    as_root_of_own_mounts(async {
        let mut fleet = Fleet::start(0).await;
        let disk = SmallDisk::under(fleet.path("relay-0")).await;
        fleet.add_relay("r0", &[]).await;
        let _agent = fleet.agent(&[0], "edge-1", "waf", &[]);
        fleet.put("waf", "rule", "small").await;
        fleet.status_becomes("waf", json!({"acked": 1})).await;

        disk.fill();
        fleet.put("waf", "rule", &value('a')).await;
        fleet.status_becomes("waf", json!({"version": 2, "acked": 1})).await;
        let failures = async || fleet.relays[0].metric("deltafan_relay_cache_write_failures_total").await;
        eventually("the failed write is counted", async || failures().await > 0.0).await;

        disk.free();
        let cached_bytes = || read_tree(fleet.path("relay-0")).values().map(Vec::len).sum::<usize>();
        eventually("the cache is written", async || cached_bytes() > VALUE_BYTES).await;
        fleet.center.kill();
        assert!(fleet.relays[0].terminate().await.success());
        fleet.relays[0].restart().await;
        fleet.relay_api(0).get_until("/v1/channels/waf/updates?since=0", json!({"version": 2})).await;
    })
    .await;
}

#[tokio::test]
async fn agent_keeps_the_last_good_content_and_converges_once_there_is_room() {
    as_root_of_own_mounts(async {
        let fleet = Fleet::start(1).await;
        let disk = SmallDisk::under(fleet.path("disk")).await;
        let dir = fleet.path("disk/waf");
        let _agent = fleet.agent(&[0], "edge-1", "waf", &["--dir", &dir]);
        fleet.put("waf", "rule", "small").await;
        fleet.status_becomes("waf", json!({"acked": 1})).await;

        disk.fill();
        fleet.put("waf", "rule", &value('a')).await;
        fleet.status_becomes("waf", json!({"version": 2, "failed": 1})).await;
        let edges = fleet.api().get("/v1/channels/waf/edges").await.text();
        assert!(edges.contains("No space left"), "{edges}");
        assert_eq!(read_tree(&dir), [("rule".to_owned(), b"small".to_vec())].into());

        disk.free();
        fleet.status_becomes("waf", json!({"version": 2, "acked": 1})).await;
        assert!(read_tree(&dir)["rule"] == value('a').as_bytes());
    })
    .await;
}

#[tokio::test]
async fn agent_runs_the_message_that_cleans_up_and_repeats_none_across_a_restart() {
    as_root_of_own_mounts(async {
        let fleet = Fleet::start(1).await;
        let disk = SmallDisk::under(fleet.path("disk")).await;
        let flags = ["--dir", "disk/jobs", "--exec", "sh", "--at-most-once"];
        let mut agent = fleet.agent(&[0], "edge-1", "jobs", &flags);
        fleet.cli(&["send", "jobs", "true", "--wait", "100"]).await.ok();

        disk.fill();
        let too_long_to_keep = format!("echo look >> ran # {}", "x".repeat(20_000));
        fleet.cli(&["send", "jobs", &too_long_to_keep, "--wait", "100"]).await.ok();
        fleet.cli(&["send", "jobs", &format!("echo reboot >> ran; kill -9 {}", agent.pid())]).await.ok();
        agent.exit().await;
        agent.respawn();
        let cleaning = "rm disk/ballast; echo clean >> ran";
        fleet.cli(&["send", "jobs", cleaning, "--wait", "100"]).await.ok();
        assert_eq!(fs::read_to_string(fleet.path("ran")).unwrap(), "look\nreboot\nclean\n");
    })
    .await;
}

#[tokio::test]
async fn agent_that_can_store_nothing_says_why_and_runs_the_message_once_it_can() {
    as_root_of_own_mounts(async {
        let fleet = Fleet::start(1).await;
        let disk = SmallDisk::under(fleet.path("disk")).await;
        // The disk is full before the agent can take any room for itself.
        disk.fill();
        let flags = ["--dir", "disk/jobs", "--exec", "cat >> ran", "--at-most-once"];
        fleet.cli(&["send", "jobs", "clean"]).await.ok();
        let _agent = fleet.agent(&[0], "edge-1", "jobs", &flags);
        fleet.status_becomes("jobs", json!({"failed": 1})).await;
        fleet.cli(&["results", "jobs", "1"]).await.ok().says("No space left");

        disk.free();
        fleet.status_becomes("jobs", json!({"acked": 1, "failed": 0})).await;
        assert_eq!(fs::read_to_string(fleet.path("ran")).unwrap(), "clean");
    })
    .await;
}
