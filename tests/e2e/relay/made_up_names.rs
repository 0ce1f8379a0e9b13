//! Names that are no channels.

use crate::fleet::*;

const REFUSAL: &str = "240 names under which nothing is known to be published";

#[tokio::test]
async fn one_device_makes_the_servers_hold_few_names_and_others_are_still_served() {
    let fleet = Fleet::builder().relay_flags(&["--threads", "2"]).start(1).await;
    let token = fleet.token(&["--role", "edge", "--edge", "till", "--channel", "*"]).await;
    let device = fleet.relay_api(0).with_token(&token);

    // It pulls as its edge, and then as an observer.
    for (prefix, query) in [("edge", "since=0&edge=till"), ("observer", "since=0")] {
        for number in 0..300 {
            let reply = device.get(&format!("/v1/channels/{prefix}-{number}/updates?{query}")).await;
            if number < 240 {
                reply.expect(304);
            } else {
                assert!(reply.refused(503, "unavailable").contains(REFUSAL));
            }
        }
    }
    fleet.relays[0].metric_becomes("deltafan_relay_channels", 480.0).await;
    let mut stream = device.websocket("edge=till").await;
    stream.subscribe("one-more", 0).await;
    assert!(stream.next_of("error").await["message"].as_str().unwrap().contains(REFUSAL));

    let mut other = fleet.subscribed(0, "other", "cmd.other").await;
    other.next_of("current").await;
    other.update_to(fleet.put("cmd.other", "key", "value").await).await;

    // A publish makes a channel of one of its names, which leaves room for another.
    fleet.put("edge-0", "key", "value").await;
    let has_room = async || device.get("/v1/channels/one-more/updates?since=0&edge=till").await.status == 304;
    eventually("the device has room again", has_room).await;
}
