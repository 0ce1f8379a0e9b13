//! A new edge gets working content, though its service has yet to start or the newest version is bad.

use super::*;

/// The agent `edge` has acked version 1 and rejected version 3. Version 2 is as bad, and no edge has tried it.
async fn fleet_with_a_bad_newest() -> (Fleet, Process) {
    let (fleet, mut agent) = fleet_with_agent(&["--check", PICKY]).await;
    agent.kill();
    fleet.put("conf", "a", "bad").await;
    fleet.put("conf", "a", "as bad").await;
    agent.respawn();
    rejected(&fleet, "conf", 3).await;
    (fleet, agent)
}

async fn has_applied(fleet: &Fleet, edge: &str, version: u64, state: &str) {
    let path = format!("/v1/channels/conf/edges?edge={edge}");
    eventually(&format!("{edge} has applied {version}, and is {state}"), async || {
        let row = fleet.api().get(&path).await.json()["edges"][0].clone();
        row["applied_version"] == version && row["state"] == state
    })
    .await;
}

#[tokio::test]
async fn first_reload_is_tried_until_the_service_is_there_and_the_files_wait_for_it() {
    let fleet = Fleet::start(1).await;
    fleet.put("conf", "a", "good").await;
    let _agent = fleet.agent(&[0], "edge", "conf", &["--reload", "test -e started"]);
    rejected(&fleet, "conf", 1).await;
    assert_eq!(files(&fleet, "edge"), json!({"a": "good"}));
    fleet.file("started", "");
    acked(&fleet, "conf", 1).await;
}

#[tokio::test]
async fn init_container_and_sidecar_come_before_their_service_with_the_newest_version_bad() {
    let (fleet, _agent) = fleet_with_a_bad_newest().await;
    let init = fleet.agent_command(&[0], "pod", "conf", &["--once", "--check", PICKY]);
    Run::of(init).await.exits(3).says("rejected version 3 of conf, and applied version 1");
    assert_eq!(files(&fleet, "pod"), json!({"a": "good"}));
    has_applied(&fleet, "pod", 1, "failed").await;

    // This one has no --check, and no init container. Its service starts only on files that work.
    let reload = format!("test -e started && {{ {PICKY}; }}");
    let mut sidecar = fleet.agent(&[0], "sidecar", "conf", &["--reload", &reload]);
    sidecar.logs("rejected version=1").await;
    files_become(&fleet, "sidecar", json!({"a": "good"})).await;
    fleet.file("started", "");
    has_applied(&fleet, "sidecar", 1, "failed").await;
    files_become(&fleet, "sidecar", json!({"a": "good"})).await;

    fleet.put("conf", "a", "mended").await;
    has_applied(&fleet, "sidecar", 4, "acked").await;
}

#[tokio::test]
async fn fallback_brings_large_values_that_the_relay_never_held_on_every_transport() {
    let mut fleet = Fleet::start(0).await;
    let large = random_bytes(300_000, 1);
    let small: Vec<_> = (0..40)
        .map(|it| json!({"key": format!("{it}"), "value": hex::encode(random_bytes(20_000, it))}))
        .collect();
    fleet.publish("conf", json!({"changes": small})).await;
    fleet.put_bytes("conf", "a", &large).await;
    fleet.put("conf", "a", "bad").await;
    fleet.add_relay("r0", &[]).await;
    for transport in ["websocket", "sse", "pull"] {
        let flags = ["--once", "--check", r#"! grep -qx bad "$DELTAFAN_DIR/a""#, "--transport", transport];
        Run::of(fleet.agent_command(&[0], transport, "conf", &flags))
            .await
            .exits(3)
            .says("and applied version 2");
        let tree = read_tree(fleet.path(transport));
        assert!(tree.len() == 41 && tree["a"] == large, "{transport}");
    }
}

#[tokio::test]
async fn history_stays_closed_to_edges_while_the_fleet_accepts_the_newest_version() {
    let (fleet, _agent) = fleet_with_agent(&[]).await;
    acked(&fleet, "conf", fleet.put("conf", "a", "without the secret").await).await;
    for rejected in [1, 2, 3] {
        let reply = fleet.relay_api(0).get(&format!("/v1/channels/conf/fallback?version={rejected}")).await;
        assert_eq!(reply.expect(404).json()["error"]["code"], "no_fallback");
    }
}

#[tokio::test]
async fn new_edge_that_rejects_a_canary_starts_with_the_stable_version() {
    let (fleet, _agent) = fleet_with_agent(&["--label", "env=canary"]).await;
    let rollout = json!({"waves": ["env=canary", "100%"], "bake": "1h", "on_failure": "pause"});
    fleet.publish("conf", json!({"changes": [{"key": "a", "value": "bad"}], "rollout": rollout})).await;
    let _new = fleet.agent(&[0], "new", "conf", &["--label", "env=canary", "--check", PICKY]);
    has_applied(&fleet, "new", 1, "failed").await;
    assert_eq!(files(&fleet, "new"), json!({"a": "good"}));
}
