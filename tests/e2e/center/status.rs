use serde_json::{Value, json};

use crate::fleet::Fleet;

#[tokio::test]
async fn each_edge_is_counted_and_listed_in_its_state() {
    let fleet = Fleet::start(1).await;
    let mut edges = Vec::new();
    for id in ["acks", "nacks", "silent", "gone"] {
        edges.push(fleet.subscribed(0, id, "waf").await);
    }
    fleet.put("waf", "k", "one").await;
    fleet.status_becomes("waf", json!({"pending": 4})).await;
    drop(edges.pop());
    edges[0].update_to(1).await;
    edges[0].ack("waf", 1).await;
    edges[1].update_to(1).await;
    edges[1].nack("waf", 1, "bad rule").await;

    let counts = json!({"total": 4, "acked": 1, "failed": 1, "pending": 1, "offline": 1, "expected": 4, "ack_rate": 25});
    fleet.status_becomes("waf", super::with(counts.clone(), "regions", json!([counts]))).await;
    let failed =
        json!({"edges": [{"edge": "nacks", "region": "r0", "reason": "bad rule", "applied_version": 0}]});
    fleet.api().get_until("/v1/channels/waf/edges?state=failed", failed).await;

    let page =
        async |query: &str| fleet.api().get(&format!("/v1/channels/waf/edges?limit=3{query}")).await.json();
    let first = page("").await;
    let second = page(&format!("&after={}", first["next"].as_str().unwrap())).await;
    let ids = [&first, &second].map(|page| page["edges"].as_array().unwrap().clone()).concat();
    assert_eq!(
        ids.iter().map(|row| row["edge"].clone()).collect::<Value>(),
        json!(["acks", "gone", "nacks", "silent"])
    );
    assert_eq!(second["next"], Value::Null);
}

#[tokio::test]
async fn a_wait_ends_at_the_ack_at_a_hopeless_nack_or_at_its_timeout() {
    let fleet = Fleet::start(1).await;
    let api = fleet.api();
    let wait = async |seconds: f64| {
        let path = format!("/v1/channels/waf/status?wait=100&timeout={seconds}");
        api.get(&path).await.expect(200).json()["reached"].clone()
    };
    fleet.put("waf", "k", "one").await;
    assert_eq!(wait(0.05).await, false, "an empty fleet is no success");

    let mut edge = fleet.subscribed(0, "edge-1", "waf").await;
    edge.update_to(1).await;
    fleet.status_becomes("waf", json!({"pending": 1})).await;
    assert_eq!(tokio::join!(wait(3600.0), edge.ack("waf", 1)).0, true);

    fleet.put("waf", "k", "two").await;
    edge.update_to(2).await;
    assert_eq!(tokio::join!(wait(3600.0), edge.nack("waf", 2, "no")).0, false);
}
