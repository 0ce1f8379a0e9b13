//! Relays whose clocks are years off.

use crate::fleet::*;

const UPDATES: &str = "/v1/channels/waf/updates";

/// Sets a relay's clock as `faketime` would. Under that program the relay would be a child, and outlive a kill.
async fn wrong_clock(time: &str) -> [(&'static str, String); 3] {
    let library =
        Run::of(command("faketime", &["-m", "-f", "+0", "printenv", "LD_PRELOAD"])).await.ok().stdout;
    [
        ("LD_PRELOAD", library.trim().into()),
        ("FAKETIME", time.into()),
        ("FAKETIME_DONT_FAKE_MONOTONIC", "1".into()),
    ]
}

async fn joins_and_judges_tokens_by_the_centers_time(time: &str, link: &str) {
    let (mut fleet, clock) = (Fleet::start(0).await, wrong_clock(time).await);
    let clock = clock.each_ref().map(|(name, value)| (*name, value.as_str()));
    fleet.put("waf", "a", "1").await;
    fleet.add_relay_in(&clock, &fleet.center.quic_address(), "r0", &["--link", link]).await;
    fleet.relays[0].logs("clock is not the center's").await;
    fleet.relays[0].ready().await;
    let holder_for = async |ttl| {
        fleet.relays[0]
            .http()
            .with_token(&fleet.token(&["--role", "edge", "--channel", "*", "--ttl", ttl]).await)
    };
    let (lasting, brief) = (holder_for("1h").await, holder_for("5s").await);
    let mut stream = brief.websocket("edge=e").await;
    lasting.get(UPDATES).await.expect(200);
    assert_eq!(stream.next_of("error").await["code"], "token_expired");
    brief.get(UPDATES).await.refused(401, "token_expired");

    eventually("the time is on disk", async || fleet.relays[0].data_dir().join("clock").exists()).await;
    fleet.center.kill();
    assert!(fleet.relays[0].terminate().await.success());
    fleet.relays[0].restart().await;
    lasting.get(UPDATES).await.expect(200);
    eventually("the brief token has expired", async || brief.get(UPDATES).await.status == 401).await;
}

#[tokio::test]
async fn relay_in_1970_joins_and_judges_tokens_by_the_centers_time() {
    joins_and_judges_tokens_by_the_centers_time("@1970-01-02 00:00:00", "quic").await;
}

#[tokio::test]
async fn relay_three_years_ahead_joins_and_judges_tokens_by_the_centers_time() {
    joins_and_judges_tokens_by_the_centers_time("+3y", "tcp").await;
}
