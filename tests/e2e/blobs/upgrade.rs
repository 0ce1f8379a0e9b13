//! `tests/fixtures/fleet-format-1` is what release 0.1.0 stored of two versions of a large value. Never edit it.

use std::fs;

use super::*;

fn list(word: &str) -> String {
    (0..8000).map(|number| format!("{word} {number}\n")).collect()
}

#[tokio::test]
async fn large_values_of_release_0_1_open_whole_everywhere_and_serve_as_bases() {
    let mut fleet = Fleet::start(0).await;
    fleet.center.kill();
    fs::remove_dir_all(fleet.center.data_dir()).unwrap();
    read_tree(project_path("tests/fixtures/fleet-format-1"))
        .iter()
        .for_each(|(name, bytes)| drop(fleet.file(name, bytes)));
    fs::rename(fleet.path("relay"), fleet.path("relay-0")).unwrap();
    fleet.edge_token = fs::read_to_string(fleet.path("edge.token")).unwrap().trim().into();
    let holds = async |fleet: &Fleet, value: &str| {
        eventually("the agent has it", async || {
            fs::read_to_string(fleet.path("edge/list")).is_ok_and(|own| own == value)
        })
        .await
    };

    fleet.add_relay("eu", &[]).await;
    let mut agent = fleet.agent(&[0], "edge", "geo", &[]);
    holds(&fleet, &list("second")).await;
    assert!(fleet.relays[0].metric("deltafan_relay_sent_bytes_total").await < 1000.0);
    assert!(
        fleet.relay_api(0).get("/v1/channels/geo/updates").await.json()["changes"][0]["value"]
            == list("second")
    );

    fleet.center.restart().await;
    fleet.center.ready().await;
    fleet.admin_token = fs::read_to_string(fleet.admin_token_file()).unwrap().trim().into();
    assert!(fetched(&fleet, "geo", "list?version=1").await == list("first").as_bytes());
    fleet
        .api()
        .get(&format!("/v1/channels/geo/blobs/{}", sha256(list("second").as_bytes())))
        .await
        .expect(200);
    let (before, edited) =
        (fleet.relays[0].metric("deltafan_relay_sent_bytes_total").await, list("second") + "more");
    fleet.put("geo", "list", &edited).await;
    holds(&fleet, &edited).await;
    assert!(fleet.relays[0].metric("deltafan_relay_sent_bytes_total").await - before < 2000.0);

    fleet.cli(&["rollback", "geo", "--to", "1", "--wait", "100"]).await.ok();
    fleet.center.restart().await;
    agent.respawn();
    fleet.center.ready().await;
    fleet.cli(&["put", "geo", "other", "1", "--wait", "100"]).await.ok();
    holds(&fleet, &list("first")).await;
    assert!(fetched(&fleet, "geo", "list?version=2").await == list("second").as_bytes());
}
