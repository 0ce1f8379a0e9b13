//! Who a wait counts, with agents that die, stop and come back.

use super::*;

/// The file of a new edge token with this presence.
async fn token_file(fleet: &Fleet, presence: &str) -> String {
    let token = fleet.token(&["--role", "edge", "--channel", "*", "--presence", presence]).await;
    fleet.file(&format!("{presence}.token"), token)
}

#[tokio::test]
async fn wait_names_the_dead_server_and_each_way_out_works() {
    let (fleet, _live) = fleet_with_agent(&["--label", "pop=ams"]).await;
    let mut dead = fleet.agent(&[0], "dead", "conf", &[]);
    fleet.status_becomes("conf", json!({"acked": 2})).await;
    dead.kill();
    eventually("it is offline", async || fleet.center.metric("deltafan_center_edges_offline").await == 1.0)
        .await;

    acked(&fleet, "conf", fleet.put("conf", "a", "new").await).await;
    let wait = async |flags: &[&str]| {
        fleet.cli(&[&["status", "conf", "--wait", "100", "--timeout", "1s"], flags].concat()).await
    };
    wait(&[]).await.exits(3).says("1 of 2 edges").says("away: dead").says("--of online").says("--presence");
    wait(&["--edge", "typo"]).await.exits(3).says("never had");
    for way_out in [["--of", "online"], ["--label", "pop=ams"], ["--edge", "edge"]] {
        wait(&way_out).await.ok();
    }
    fleet.cli(&["forget", "dead", "--channel", "conf"]).await.ok();
    wait(&[]).await.ok();
}

#[tokio::test]
async fn pod_is_forgotten_at_its_goodbye_on_every_transport() {
    let (fleet, _server) = fleet_with_agent(&[]).await;
    let token = token_file(&fleet, "ephemeral").await;
    let mut pods = ["websocket", "sse", "pull"]
        .map(|name| fleet.agent(&[0], name, "conf", &["--transport", name, "--token-file", &token]));
    fleet.status_becomes("conf", json!({"acked": 4})).await;
    for pod in &mut pods {
        assert!(pod.terminate().await.success());
    }
    fleet.status_becomes("conf", json!({"total": 1, "acked": 1})).await;
}

#[tokio::test]
async fn sleeping_device_does_not_hold_up_a_wait() {
    let (fleet, _server) = fleet_with_agent(&[]).await;
    let token = token_file(&fleet, "intermittent").await;
    let mut device = fleet.agent(&[0], "device", "conf", &["--token-file", &token]);
    fleet.status_becomes("conf", json!({"acked": 2})).await;
    device.kill();
    eventually("it is offline", async || fleet.center.metric("deltafan_center_edges_offline").await == 1.0)
        .await;
    fleet.cli(&["put", "conf", "a", "new", "--wait", "100"]).await.ok().says("1 of 1 edge");
    fleet.cli(&["status", "conf", "--why"]).await.ok().says("away, and not expected");
}

#[tokio::test]
async fn retry_applies_a_version_once_its_obstacle_is_gone_on_every_transport() {
    let fleet = Fleet::start(1).await;
    fleet.put("conf", "a", "good").await;
    let _agents = ["websocket", "sse", "pull"].map(|name| {
        fleet.agent(
            &[0],
            name,
            "conf",
            &["--transport", name, "--check", &format!("test ! -e {}", fleet.path("rock"))],
        )
    });
    fleet.status_becomes("conf", json!({"acked": 3})).await;
    let obstacle = fleet.file("rock", "");
    fleet.put("conf", "a", "new").await;
    fleet.status_becomes("conf", json!({"failed": 3})).await;
    fleet.cli(&["retry", "conf", "--wait", "100"]).await.exits(3).says("--check failed");
    fleet.status_becomes("conf", json!({"failed": 3})).await;

    std::fs::remove_file(obstacle).unwrap();
    fleet.cli(&["retry", "conf", "--edge", "sse", "--wait", "100"]).await.ok().says("asked 1 edge");
    assert_eq!(files(&fleet, "pull"), json!({"a": "good"}));
    fleet.cli(&["retry", "conf", "--wait", "100"]).await.ok().says("3 of 3");
    assert_eq!(files(&fleet, "pull"), json!({"a": "new"}));
}

#[tokio::test]
async fn reload_that_reboots_runs_twice_and_its_image_is_fetched_once() {
    let reload = "echo $DELTAFAN_VERSION >> reloads; if [ -e reboots ]; then kill -9 $PPID; fi";
    let (fleet, mut agent) = fleet_with_agent(&["--reload", reload]).await;
    let (reboots, image) = (fleet.file("reboots", ""), random_bytes(3 << 20, 1));
    fleet.file("image", &image);
    fleet.cli(&["put", "conf", "image", "--file", "image"]).await.ok();
    for _ in 0..2 {
        agent.exit().await;
        agent.respawn();
    }
    assert!(rejected(&fleet, "conf", 2).await.starts_with("unknown:"));
    assert_eq!(lines(&fleet, "reloads").len(), 3);

    std::fs::remove_file(reboots).unwrap();
    fleet.cli(&["retry", "conf", "--wait", "100"]).await.ok();
    assert!(read_tree(fleet.path("edge"))["image"] == image);
    let sent = fleet.relays[0].metric("deltafan_relay_sent_bytes_total").await;
    assert!((1.0..1.5).contains(&(sent / image.len() as f64)), "{sent}");
}
