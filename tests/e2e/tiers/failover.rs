//! Parents that fail, and addresses that lead in a circle.

use serde_json::json;

use super::{error, relay_token};
use crate::fleet::*;

#[tokio::test]
async fn a_site_moves_to_the_next_parent_then_to_the_center_and_returns_while_its_edge_stays() {
    let mut fleet = Fleet::start(0).await;
    for _ in 0..2 {
        fleet.add_below(&[None], &[]).await;
    }
    let site = fleet.add_below(&[Some(0), Some(1), None], &[]).await;
    let mut edge = fleet.subscribed(site, "edge-1", "waf").await;
    let mut is_served_under = async |fleet: &Fleet, parent| {
        fleet.hangs_from(site, parent).await;
        let version = fleet.put("waf", "parent", &format!("{parent:?} {}", fastrand::u64(..))).await;
        edge.update_to(version).await;
        edge.ack("waf", version).await;
        fleet.status_becomes("waf", json!({"version": version, "acked": 1, "total": 1})).await;
    };
    is_served_under(&fleet, Some(0)).await;
    fleet.relays[0].kill();
    is_served_under(&fleet, Some(1)).await;
    assert!(fleet.relays[1].terminate().await.success());
    is_served_under(&fleet, None).await;
    fleet.relays[0].restart().await;
    is_served_under(&fleet, Some(0)).await;
}

#[tokio::test]
async fn edges_below_a_lost_parent_stay_pending_and_are_counted_when_it_returns() {
    let mut fleet = Fleet::chain(3).await;
    let _agent = fleet.agent(&[2], "edge-1", "waf", &[]);
    fleet.put("waf", "rule", "1").await;
    fleet.status_becomes("waf", json!({"acked": 1})).await;
    fleet.relays[0].pause();
    fleet.center.metric_becomes("deltafan_center_relay_up", 0.0).await;
    fleet.put("waf", "rule", "2").await;
    let status = fleet.status("waf").await;
    assert_eq!([&status["acked"], &status["pending"], &status["total"]], [0, 1, 1], "{status}");
    assert_eq!(fleet.listed_relay(2).await["parent"], "relay-1");

    fleet.relays[0].restart().await;
    fleet.status_becomes("waf", json!({"version": 2, "acked": 1})).await;
}

#[tokio::test]
async fn a_parent_that_is_cut_off_serves_a_site_that_has_lost_its_disk_even_after_a_restart() {
    let mut fleet = Fleet::chain(2).await;
    let stranger = relay_token(&fleet, "stranger.token", &[]).await;
    let value = random_bytes(300_000, 1);
    fleet.put_bytes("waf", "list", &value).await;
    fleet.subscribed(0, "edge-0", "waf").await.update_to(1).await;
    fleet.center.kill();
    assert!(fleet.relays[0].terminate().await.success());
    fleet.relays[0].restart().await;
    fleet.relays[1].kill();
    std::fs::remove_dir_all(fleet.relays[1].data_dir()).unwrap();
    fleet.relays[1].restart().await;
    fleet.relays[1].ready().await;

    let _agent = fleet.agent(&[1], "edge-1", "waf", &[]);
    let file = fleet.path("edge-1/list");
    eventually("the edge has the value", async || std::fs::read(&file).is_ok_and(|it| it == value)).await;
    error(&mut fleet.subscribed(1, "edge-2", "waf").await, "stale").await;
    let refusal = error(&mut fleet.subscribed(1, "edge-3", "unheard-of").await, "unavailable").await;
    assert!(refusal["message"].as_str().unwrap().contains("does not hold the channel"), "{refusal}");
    assert_eq!(fleet.relays[1].metric("deltafan_relay_center_up").await, 0.0);

    let parent = fleet.link_address(Some(0));
    let new = fleet.add_relay_via(&parent, "new", &["--token-file", &stranger]).await;
    fleet.relays[new].logs("has not seen the center accept your token").await;

    fleet.center.restart().await;
    fleet.hangs_from(new, Some(0)).await;
    fleet.status_becomes("waf", json!({"acked": 1})).await;
}

#[tokio::test]
async fn a_loop_is_refused_with_its_cause_and_the_relays_stay_where_they_can_reach_the_center() {
    let mut fleet = Fleet::chain(2).await;
    let below = fleet.link_address(Some(1));
    fleet.relays[0].flags.splice(0..0, ["--center".to_owned(), below]);
    fleet.relays[0].restart().await;
    fleet.relays[0].logs("this would be a loop (relay-0 > relay-1 > relay-0)").await;
    fleet.hangs_from(0, None).await;
    fleet.hangs_from(1, Some(0)).await;
    fleet.subscribed(1, "edge-1", "waf").await.update_to(fleet.put("waf", "k", "1").await).await;
}
