//! Several channels in one directory.

use super::*;

/// Notes the whole directory in one line, and fails if any of it is `bad`.
const NOTE: &str = r#"cd "$DELTAFAN_DIR"; grep -r '' . | cut -c3- | sort | paste -s -d' ' >> "$OLDPWD/seen"; ! grep -r bad ."#;
const LAYERS: [&str; 4] = ["--overlay", "site", "--overlay", "own"];

fn agent(fleet: &Fleet, flags: &[&str]) -> Process {
    fleet.agent(&[0], "edge", "shared", &[&LAYERS, flags].concat())
}

async fn publish_layers(fleet: &Fleet) {
    fleet
        .publish(
            "shared",
            json!({"changes": [{"key": "a", "value": "shared"}, {"key": "b", "value": "shared"}]}),
        )
        .await;
    fleet.put("site", "b", "site").await;
}

#[tokio::test]
async fn later_layers_win_and_the_service_never_gets_the_base_alone() {
    let fleet = Fleet::start(1).await;
    publish_layers(&fleet).await;
    let mut agent = agent(&fleet, &["--reload", NOTE]);
    acked(&fleet, "shared", 1).await;
    acked(&fleet, "site", 1).await;
    acked(&fleet, "own", fleet.put("own", "b", "own").await).await;
    // A value that is covered needs no reload.
    acked(&fleet, "site", fleet.put("site", "b", "covered").await).await;
    fleet.cli(&["delete", "own", "b", "--wait", "100"]).await.ok();
    assert_eq!(lines(&fleet, "seen"), ["a:shared b:site", "a:shared b:own", "a:shared b:covered"]);

    fleet.relays[0].pause();
    agent.kill();
    std::fs::remove_dir_all(fleet.path("edge")).unwrap();
    agent.respawn();
    agent.logs("restored=true").await;
    assert_eq!(files(&fleet, "edge"), json!({"a": "shared", "b": "covered"}));
    fleet.relays[0].resume();
}

#[tokio::test]
async fn bad_overlay_is_blamed_alone_and_holds_up_no_other_layer() {
    for command in ["--check", "--reload"] {
        let fleet = Fleet::start(1).await;
        publish_layers(&fleet).await;
        fleet.put("own", "c", "bad").await;
        let mut agent = agent(&fleet, &[command, NOTE]);
        acked(&fleet, "shared", 1).await;
        acked(&fleet, "site", 1).await;
        assert!(rejected(&fleet, "own", 1).await.ends_with("./c:bad"));
        files_become(&fleet, "edge", json!({"a": "shared", "b": "site"})).await;

        agent.kill();
        fleet.put("shared", "a", "2").await;
        fleet.put("site", "b", "bad").await;
        fleet.put("own", "c", "2").await;
        agent.respawn();
        rejected(&fleet, "site", 2).await;
        acked(&fleet, "shared", 2).await;
        acked(&fleet, "own", 2).await;
        files_become(&fleet, "edge", json!({"a": "2", "b": "site", "c": "2"})).await;
    }
}

#[tokio::test]
async fn changes_that_need_each_other_are_applied_together() {
    let fleet = Fleet::start(1).await;
    fleet.put("shared", "a", "1").await;
    fleet.put("site", "b", "1").await;
    let _agent = agent(&fleet, &["--check", r#"cmp "$DELTAFAN_DIR/a" "$DELTAFAN_DIR/b""#]);
    acked(&fleet, "site", 1).await;
    rejected(&fleet, "site", fleet.put("site", "b", "2").await).await;
    acked(&fleet, "shared", fleet.put("shared", "a", "2").await).await;
    acked(&fleet, "site", 2).await;
    assert_eq!(files(&fleet, "edge"), json!({"a": "2", "b": "2"}));
}

#[tokio::test]
async fn overlay_that_makes_the_service_ill_later_is_taken_back_alone() {
    let fleet = Fleet::start(1).await;
    publish_layers(&fleet).await;
    let health = r#"! { test -e ill && grep leak "$DELTAFAN_DIR/b"; }"#;
    let _agent = agent(&fleet, &["--health", health, "--health-interval", "10ms", "--health-for", "10m"]);
    acked(&fleet, "site", 1).await;
    acked(&fleet, "site", fleet.put("site", "b", "leak").await).await;
    fleet.file("ill", "");
    rejected(&fleet, "site", 2).await;
    assert_eq!(files(&fleet, "edge"), json!({"a": "shared", "b": "site"}));
    acked(&fleet, "shared", 1).await;
}

#[tokio::test]
async fn audit_of_any_layer_finds_a_missing_overlay() {
    let fleet = Fleet::start(1).await;
    fleet.put("shared", "a", "shared").await;
    fleet.put("site", "b", "site").await;
    let _agent = agent(&fleet, &[]);
    acked(&fleet, "site", 1).await;
    for channel in ["shared", "site"] {
        acked(&fleet, channel, 1).await;
        assert_eq!(fleet.cli(&["audit", channel, "--json"]).await.json()["matched"], 1);
        std::fs::remove_file(fleet.path("edge/b")).unwrap();
        assert_eq!(fleet.cli(&["audit", channel, "--json"]).await.json()["drifted"], 1);
        files_become(&fleet, "edge", json!({"a": "shared", "b": "site"})).await;
    }
}

#[tokio::test]
async fn overlay_that_is_no_longer_named_goes_through_the_check_and_leaves_the_disk() {
    let fleet = Fleet::start(1).await;
    fleet.put("shared", "a", "shared").await;
    fleet.put("site", "b", "former site").await;
    let mut first = agent(&fleet, &[]);
    acked(&fleet, "site", 1).await;
    first.terminate().await;
    let _second = fleet.agent(&[0], "edge", "shared", &["--check", NOTE]);
    files_become(&fleet, "edge", json!({"a": "shared"})).await;
    assert_eq!(lines(&fleet, "seen"), ["a:shared"]);
    let holds_value = |bytes: &Vec<u8>| memchr::memmem::find(bytes, b"former site").is_some();
    eventually("the value leaves the disk", async || {
        !read_tree(fleet.path(".edge.deltafan")).values().any(holds_value)
    })
    .await;
}

#[tokio::test]
async fn new_edge_falls_back_on_an_overlay_that_its_service_cannot_do_without() {
    let fleet = Fleet::start(1).await;
    publish_layers(&fleet).await;
    fleet.put("site", "b", "bad").await;
    let flags = [&LAYERS[..], &["--check", r#"grep -q site "$DELTAFAN_DIR/b""#]].concat();
    Run::of(fleet.agent_command(&[0], "once", "shared", &[&flags[..], &["--once"]].concat())).await.exits(3);
    let _agent = fleet.agent(&[0], "edge", "shared", &flags);
    fleet.status_becomes("shared", json!({"acked": 2})).await;
    for edge in ["once", "edge"] {
        files_become(&fleet, edge, json!({"a": "shared", "b": "site"})).await;
    }
}

#[tokio::test]
async fn overlay_that_came_before_the_base_it_needs_is_checked_again() {
    let fleet = Fleet::start(1).await;
    publish_layers(&fleet).await;
    let _agent = agent(&fleet, &["--check", r#"cd "$DELTAFAN_DIR"; test ! -e user || test -e needed"#]);
    acked(&fleet, "site", 1).await;
    rejected(&fleet, "site", fleet.put("site", "user", "").await).await;
    fleet.put("shared", "needed", "").await;
    acked(&fleet, "site", 2).await;
}

#[tokio::test]
async fn once_fails_if_the_files_of_a_former_overlay_cannot_be_taken_out() {
    let fleet = Fleet::start(1).await;
    publish_layers(&fleet).await;
    let once = |overlay| {
        let check = r#"sleep 0.2; grep -q site "$DELTAFAN_DIR/b""#;
        Run::of(fleet.agent_command(
            &[0],
            "edge",
            "shared",
            &["--once", "--overlay", overlay, "--check", check],
        ))
    };
    once("site").await.ok();
    once("unpublished").await.exits(3);
}

#[tokio::test]
async fn overlay_does_not_bring_back_a_base_whose_rollback_waits_for_the_service() {
    let fleet = Fleet::start(1).await;
    publish_layers(&fleet).await;
    let reload = format!("if rm armed 2>/dev/null; then touch ill; fi; {NOTE}");
    let health = ["--health", "test ! -e ill", "--health-interval", "200ms", "--health-for", "10m"];
    let mut agent = agent(&fleet, &[&health[..], &["--reload", &reload]].concat());
    acked(&fleet, "shared", 1).await;
    acked(&fleet, "shared", fleet.put("shared", "a", "mistake").await).await;
    fleet.file("armed", "");
    fleet.cli(&["rollback", "shared"]).await.ok();
    agent.logs("rejected version=3").await;

    fleet.put("site", "b", "new").await;
    eventually("the service was given the overlay", async || {
        lines(&fleet, "seen").iter().any(|files| files.contains("b:new"))
    })
    .await;
    let seen = lines(&fleet, "seen");
    assert_eq!(seen.iter().filter(|files| files.contains("mistake")).count(), 1, "{seen:?}");
}

#[tokio::test]
async fn rollback_of_one_of_two_equal_overlays_is_acked_once_the_service_recovers() {
    let fleet = Fleet::start(1).await;
    publish_layers(&fleet).await;
    fleet.put("own", "b", "own").await;
    let reload = "if rm armed 2>/dev/null; then touch ill; fi";
    let health = ["--health", "test ! -e ill", "--health-interval", "200ms", "--health-for", "10m"];
    let mut agent = agent(&fleet, &[&health[..], &["--reload", reload]].concat());
    acked(&fleet, "own", 1).await;
    for overlay in ["site", "own"] {
        acked(&fleet, overlay, fleet.put(overlay, "b", "equal").await).await;
    }
    fleet.file("armed", "");
    fleet.cli(&["rollback", "own"]).await.ok();
    agent.logs("rejected version=3").await;

    std::fs::remove_file(fleet.path("ill")).unwrap();
    acked(&fleet, "own", 3).await;
    assert_eq!(files(&fleet, "edge"), json!({"a": "shared", "b": "own"}));
}
