//! Crashes, power cuts, and starting with no network.

use std::fs;

use super::middlebox::{Middlebox, Mode};
use super::*;

const RELOAD: &str = r#"echo "$(cat "$DELTAFAN_DIR/a")" >> loaded"#;

#[tokio::test]
async fn agent_restores_its_directory_with_no_network() {
    let (mut fleet, mut agent) = fleet_with_agent(&["--reload", RELOAD]).await;
    fleet.relays[0].kill();
    agent.terminate().await;
    agent.respawn();
    agent.logs("restored=false").await;
    assert_eq!(lines(&fleet, "loaded"), ["good"]);

    agent.kill();
    fs::remove_dir_all(fleet.path("edge")).unwrap();
    agent.respawn();
    agent.logs("restored=true").await;
    assert_eq!(files(&fleet, "edge"), json!({"a": "good"}));
    assert_eq!(lines(&fleet, "loaded"), ["good", "good"]);
}

#[tokio::test]
async fn agent_killed_at_any_step_comes_back_to_what_it_acknowledged() {
    // Each command kills its agent if it finds its own name; `undo` fails, and kills after the swap back.
    let die_on = |step: &str| format!(r#"! grep -q {step} "$DELTAFAN_DIR/a" || kill -9 $PPID"#);
    let undo = r#"if grep -q undo "$DELTAFAN_DIR/a"; then touch undoing; exit 1; fi
        if rm undoing 2>/dev/null; then kill -9 $PPID; exit; fi"#;
    let reload = format!("{undo}; {RELOAD}; {}", die_on("reload"));
    let (check, health) = (die_on("check"), die_on("health"));
    let flags = ["--check", &check, "--reload", &reload, "--health", &health, "--health-interval", "10ms"];
    let (fleet, mut agent) = fleet_with_agent(&flags).await;

    let nowhere = Middlebox::before(&fleet.relays[0], Mode::Silent).await;
    for step in ["check", "reload", "health", "undo"] {
        fleet.put("conf", "a", step).await;
        assert_eq!(agent.exit().await.code(), None, "{step}");
        let loads = lines(&fleet, "loaded").len();
        let mut offline = fleet.agent(&[], "edge", "conf", &["--relay", &nowhere.url, "--reload", RELOAD]);
        offline.logs("starting from the local copy").await;
        assert_eq!(files(&fleet, "edge"), json!({"a": "good"}), "{step}");
        assert_eq!(lines(&fleet, "loaded")[loads..], ["good"][..usize::from(step != "check")], "{step}");
        assert_eq!(fleet.status("conf").await["acked"], 0, "{step}");
        offline.kill();

        let version = fleet.put("conf", "a", "good").await;
        agent.respawn();
        acked(&fleet, "conf", version).await;
    }
}

#[tokio::test]
async fn first_version_that_never_passed_does_not_outlive_a_crash() {
    let fleet = Fleet::start(1).await;
    fleet.put("conf", "a", "unproven").await;
    fleet.agent(&[0], "edge", "conf", &["--reload", "kill -9 $PPID"]).exit().await;
    assert_eq!(files(&fleet, "edge"), json!({"a": "unproven"}));

    let nowhere = Middlebox::before(&fleet.relays[0], Mode::Silent).await;
    let _offline = fleet.agent(&[], "edge", "conf", &["--relay", &nowhere.url]);
    files_become(&fleet, "edge", json!({})).await;
}

#[tokio::test]
async fn damaged_state_is_reported_and_fetched_afresh_while_the_files_stay() {
    let (fleet, mut agent) = fleet_with_agent(&[]).await;
    let copy = fleet.path(".edge.deltafan/copy");
    let damages: [fn(Vec<u8>) -> Vec<u8>; 3] =
        [|_| Vec::new(), |bytes| bytes[..bytes.len() - 1].to_vec(), |bytes| vec![0; bytes.len()]];
    for damage in damages {
        agent.terminate().await;
        fs::write(&copy, damage(fs::read(&copy).unwrap())).unwrap();
        fleet.relays[0].pause();
        agent = fleet.agent(&[0], "edge", "conf", &[]);
        agent.logs("copy is damaged").await;
        assert_eq!(files(&fleet, "edge"), json!({"a": "good"}));

        fleet.relays[0].resume();
        agent.logs("received a snapshot version=1").await;
        agent.logs("applied version=1").await;
        acked(&fleet, "conf", 1).await;
    }
}

#[tokio::test]
async fn state_from_a_later_release_stops_the_agent_and_is_left_alone() {
    let (fleet, mut agent) = fleet_with_agent(&[]).await;
    agent.terminate().await;
    let copy = fleet.file(".edge.deltafan/copy", "deltafan copy 3\nunknown");
    agent.respawn();
    assert_eq!(agent.exit().await.code(), Some(1));
    assert!(agent.log().contains("has format 3, which is newer"));
    assert_eq!(fs::read_to_string(copy).unwrap(), "deltafan copy 3\nunknown");
    assert_eq!(files(&fleet, "edge"), json!({"a": "good"}));
}

#[tokio::test]
async fn files_put_into_a_directory_that_never_held_a_version_are_not_taken_over() {
    let fleet = Fleet::start(1).await;
    let mut agent = fleet.agent(&[0], "edge", "conf", &[]);
    agent.logs("connected").await;
    agent.terminate().await;
    fleet.file("edge/precious", "mine");
    fleet.put("conf", "a", "good").await;

    agent.respawn();
    assert_eq!(agent.exit().await.code(), Some(1));
    assert!(agent.log().contains("did not write"));
    assert_eq!(files(&fleet, "edge"), json!({"precious": "mine"}));
}

#[tokio::test]
async fn rejected_version_that_passes_after_a_restart_counts_as_acked() {
    let (fleet, mut agent) = fleet_with_agent(&["--check", "test ! -e rock"]).await;
    let obstacle = fleet.file("rock", "");
    rejected(&fleet, "conf", fleet.put("conf", "a", "new").await).await;
    agent.kill();
    fs::remove_file(obstacle).unwrap();
    agent.respawn();
    acked(&fleet, "conf", 2).await;
}
