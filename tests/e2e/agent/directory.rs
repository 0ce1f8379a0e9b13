//! What the agent does, and refuses to do, to files.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::fs::{Mode, OFlags, openat};

use super::*;

#[tokio::test]
async fn key_deleted_while_away_is_gone_even_beyond_history() {
    let mut fleet = Fleet::builder().center_flags(&["--history-versions", "2"]).start(1).await;
    fleet.put("conf", "a", "1").await;
    fleet.put("conf", "old/deep/b", "2").await;
    let mut agent = fleet.agent(&[0], "edge", "conf", &[]);
    acked(&fleet, "conf", 2).await;
    agent.kill();

    fleet.cli(&["delete", "conf", "old/deep/b"]).await.ok();
    for value in ["4", "5", "6", "7"] {
        fleet.put("conf", "a", value).await;
    }
    let without_history = fleet.add_relay("r1", &[]).await;
    let mut agent = fleet.agent(&[without_history], "edge", "conf", &[]);
    acked(&fleet, "conf", 7).await;
    agent.logs("received a snapshot version=7").await;
    assert_eq!(fs::read_dir(fleet.path("edge")).unwrap().count(), 1);
    assert_eq!(files(&fleet, "edge"), json!({"a": "7"}));
}

#[tokio::test]
async fn reader_that_takes_the_lock_never_sees_half_of_a_version() {
    let fleet = Fleet::start(1).await;
    let keys: Vec<String> = (0..20).map(|number| format!("d{}/f{number}", number % 3)).collect();
    let publish = async |value: u32| {
        let changes: Vec<_> =
            keys.iter().map(|key| json!({"key": key, "value": value.to_string()})).collect();
        acked(&fleet, "conf", fleet.publish("conf", json!({"changes": changes})).await).await;
    };
    let _agent = fleet.agent(&[0], "edge", "conf", &[]);
    publish(0).await;

    let done = Arc::new(AtomicBool::new(false));
    let (stop, path, names) = (done.clone(), fleet.path("edge"), keys.clone());
    let reader = std::thread::spawn(move || {
        loop {
            let is_last = stop.load(Ordering::SeqCst);
            // The pause lets the agent in.
            std::thread::sleep(std::time::Duration::from_millis(1));
            let tree = fs::File::open(&path).unwrap();
            tree.lock_shared().unwrap();
            let open =
                |name: &String| fs::File::from(openat(&tree, name, OFlags::RDONLY, Mode::empty()).unwrap());
            let values: Vec<_> =
                names.iter().map(|name| std::io::read_to_string(open(name)).unwrap()).collect();
            assert!(values.iter().all(|value| *value == values[0]), "{values:?}");
            if is_last {
                return values[0].clone();
            }
        }
    });
    for value in 1..=7 {
        publish(value).await;
    }
    done.store(true, Ordering::SeqCst);
    assert_eq!(reader.join().unwrap(), "7");
}

#[tokio::test]
async fn keys_that_would_escape_or_collide_are_nacked() {
    let (fleet, _agent) = fleet_with_agent(&[]).await;
    let absolute = fleet.path("escaped");
    for (key, cause) in
        [("../escaped", "leave"), ("../../escaped", "leave"), (&absolute, "leave"), ("a/b", "collide")]
    {
        let changes = json!([{"key": "a", "value": "good"}, {"key": key, "value": "x"}]);
        let version = fleet.publish("conf", json!({"changes": changes, "replace": true})).await;
        assert!(rejected(&fleet, "conf", version).await.contains(cause), "{key}");
        assert_eq!(files(&fleet, "edge"), json!({"a": "good"}));
    }
    assert!(!read_tree(fleet.dir()).keys().any(|name| name.ends_with("escaped")));
}

#[tokio::test]
async fn planted_links_are_replaced_and_never_written_through() {
    let (fleet, _agent) = fleet_with_agent(&[]).await;
    let outside = fleet.file("outside/a", "untouched");
    fs::remove_file(fleet.path("edge/a")).unwrap();
    symlink(&outside, fleet.path("edge/a")).unwrap();
    symlink(fleet.path("outside"), fleet.path("edge/d")).unwrap();
    symlink(fleet.path("outside"), fleet.path(".edge.deltafan/staged")).unwrap();
    let changes = json!([{"key": "a", "value": "2"}, {"key": "d/a", "value": "2"}]);
    acked(&fleet, "conf", fleet.publish("conf", json!({"changes": changes})).await).await;
    assert_eq!(files(&fleet, "edge"), json!({"a": "2", "d/a": "2"}));

    fs::remove_dir_all(fleet.path("edge")).unwrap();
    symlink(fleet.path("outside"), fleet.path("edge")).unwrap();
    acked(&fleet, "conf", fleet.put("conf", "a", "3").await).await;
    assert_eq!(files(&fleet, "edge"), json!({"a": "3", "d/a": "2"}));
    assert_eq!(files(&fleet, "outside"), json!({"a": "untouched"}));
}

#[tokio::test]
async fn directory_that_is_not_the_agents_alone_is_refused() {
    let (fleet, mut first) = fleet_with_agent(&[]).await;
    let refusal = async |dir: &str| {
        let mut agent = fleet.agent(&[0], "second", "conf", &["--dir", dir]);
        assert_eq!(agent.exit().await.code(), Some(1));
        agent.log()
    };
    assert!(refusal("edge").await.contains("another agent"));

    fleet.file("home/.notes", "mine");
    assert!(refusal("home").await.contains("did not write, such as \".notes\""));
    assert!(refusal("home/.notes").await.contains("not a directory"));
    assert!(!fs::exists(fleet.path(".home.deltafan")).unwrap());

    first.kill();
    fs::remove_dir_all(fleet.path("edge")).unwrap();
    fs::rename(fleet.path("home"), fleet.path("edge")).unwrap();
    assert!(refusal("edge").await.contains("did not write"));
    assert_eq!(files(&fleet, "edge"), json!({".notes": "mine"}));
}

#[tokio::test]
async fn existing_empty_directory_is_taken_and_modes_follow_the_flags() {
    let fleet = Fleet::start(1).await;
    fs::create_dir(fleet.path("edge")).unwrap();
    fleet.put("conf", "d/a", "1").await;
    let stat = |name| fs::symlink_metadata(fleet.path(name)).unwrap();
    let modes = || ["edge/d", "edge/d/a"].map(|name| stat(name).mode() & 0o777);
    let mut agent = fleet.agent(&[0], "edge", "conf", &[]);
    acked(&fleet, "conf", 1).await;
    assert_eq!(modes(), [0o750, 0o640]);

    let unchanged = stat("edge/d/a").modified().unwrap();
    acked(&fleet, "conf", fleet.put("conf", "b", "2").await).await;
    assert_eq!(stat("edge/d/a").modified().unwrap(), unchanged);

    agent.kill();
    // Only root may give files away.
    let user = if stat("edge").uid() == 0 { 12_345 } else { stat("edge").uid() };
    let mut agent = fleet.agent(&[0], "edge", "conf", &["--file-mode", "644", "--owner", &user.to_string()]);
    agent.logs("starting from the local copy").await;
    assert_eq!(modes(), [0o755, 0o644]);
    assert_eq!(["edge", "edge/d", "edge/d/a"].map(|name| stat(name).uid()), [user; 3]);
}

#[tokio::test]
async fn audit_finds_and_repairs_changes_made_by_hand() {
    for transport in ["websocket", "sse", "pull"] {
        audit_changes_made_by_hand(transport).await;
    }
}

async fn audit_changes_made_by_hand(transport: &str) {
    let (fleet, _agent) = fleet_with_agent(&["--reload", "echo >> reloads", "--transport", transport]).await;
    let audit = async || {
        let found = fleet.api().post("/v1/channels/conf/audit", &json!({})).await.expect(200).json();
        ["matched", "drifted", "silent"].map(|count| found[count].as_u64().unwrap())
    };
    assert_eq!(audit().await, [1, 0, 0]);
    for change in ["echo edited > edge/a", "touch edge/added", "rm edge/a"] {
        shell(&fleet, change).await.ok();
        assert_eq!(audit().await, [0, 1, 0], "{change}");
        files_become(&fleet, "edge", json!({"a": "good"})).await;
        assert_eq!(audit().await, [1, 0, 0], "{change}");
        acked(&fleet, "conf", 1).await;
    }
    assert_eq!(lines(&fleet, "reloads").len(), 4);
    assert_eq!(fleet.event("audit.drifted").await["details"], json!({"drifted": 1, "edges": ["edge"]}));
}

#[tokio::test]
async fn deleting_a_channel_empties_only_the_directories_that_ask_for_it() {
    let (fleet, mut keeping) = fleet_with_agent(&[]).await;
    let _emptying = fleet.agent(&[0], "emptying", "conf", &["--on-delete", "empty"]);
    fleet.status_becomes("conf", json!({"acked": 2})).await;

    fleet.api().delete("/v1/channels/conf").await;
    files_become(&fleet, "emptying", json!({})).await;
    let holds_value = |bytes: &Vec<u8>| bytes.windows(4).any(|window| window == b"good");
    let state = fleet.path(".emptying.deltafan");
    eventually("the value leaves the disk", async || !read_tree(&state).values().any(holds_value)).await;
    keeping.logs("the channel was deleted").await;
    assert_eq!(files(&fleet, "edge"), json!({"a": "good"}));

    fleet.put("conf", "b", "again").await;
    for edge in ["edge", "emptying"] {
        files_become(&fleet, edge, json!({"b": "again"})).await;
    }
}
