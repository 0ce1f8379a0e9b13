//! Two machines with one edge id, as an operator sees them.

use serde_json::json;

use crate::fleet::*;

const GAUGE: &str = "deltafan_center_duplicate_edges";

/// Waits until the gauge counts `clone`, and checks that every report names it and no other edge.
async fn is_reported(fleet: &Fleet) {
    fleet.center.metric_becomes(GAUGE, 1.0).await;
    fleet.cli(&["status"]).await.ok().says("deltafan edges --duplicate");
    fleet.cli(&["edges", "waf"]).await.ok().says("duplicate id");
    let listed = fleet.cli(&["edges", "--duplicate", "--json"]).await.ok().json();
    let ids: Vec<_> = listed["edges"].as_array().unwrap().iter().map(|row| &row["edge"]).collect();
    assert_eq!(ids, ["clone"]);
    assert_eq!(fleet.status("waf").await["total"], 2, "the clones count once");
}

#[tokio::test]
async fn clones_on_two_relays_are_reported_until_one_of_them_goes() {
    let fleet = Fleet::builder().center_flags(&["--duplicate-after", "200ms"]).start(2).await;
    fleet.put("waf", "a", "1").await;
    let _others = (fleet.subscribed(0, "single", "waf").await, fleet.subscribed(0, "clone", "waf").await);
    fleet.status_becomes("waf", json!({"pending": 2})).await;
    let clone = fleet.subscribed(1, "clone", "waf").await;
    is_reported(&fleet).await;

    drop(clone);
    fleet.center.metric_becomes(GAUGE, 0.0).await;
    assert_eq!(fleet.status("waf").await["pending"], 2);
}

#[tokio::test]
async fn clones_that_keep_pushing_each_other_out_are_reported_and_one_reconnect_is_not() {
    let fleet = Fleet::start(1).await;
    let mut streams = Vec::new();
    for (round, edge) in (1..).zip(["single", "single", "clone", "clone", "clone", "clone"]) {
        fleet.put("waf", "a", &round.to_string()).await;
        let mut stream = fleet.subscribed(0, edge, "waf").await;
        stream.update_to(round).await;
        // Once this ack is counted the center has also heard of the takeover.
        stream.ack("waf", round).await;
        let row = format!("/v1/channels/waf/edges?edge={edge}");
        eventually("the ack is in", async || {
            fleet.api().get(&row).await.json()["edges"][0]["applied_version"] == round
        })
        .await;
        streams.push(stream);
    }
    assert_eq!(streams[2].next_of("error").await["code"], "superseded");
    is_reported(&fleet).await;
    assert_eq!(fleet.status("waf").await["acked"], 0, "the ack of one clone proves nothing");
}
