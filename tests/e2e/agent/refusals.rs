//! A device that is refused shows so at the center, and can be let back in from there.

use super::*;

async fn is_refused(fleet: &Fleet, edge: &str, code: &str) {
    let path = format!("/v1/edges/{edge}");
    eventually(&format!("{edge} is shown as {code}"), async || {
        fleet.api().get(&path).await.json()["refusal"]["code"] == code
    })
    .await;
}

async fn own_token(fleet: &Fleet, flags: &[&str]) -> String {
    let token = fleet.token(&[&["--role", "edge", "--channel", "conf"], flags].concat()).await;
    fleet.file("edge.token", &token);
    token
}

async fn is_locked_out(fleet: &Fleet, token: &str) {
    let relay = fleet.relay_api(0).with_token(token);
    eventually("the token is refused", async || {
        relay.get("/v1/channels/conf/updates?since=0").await.status == 401
    })
    .await;
}

#[tokio::test]
async fn token_that_expired_in_a_drawer_is_named_and_readmitted_though_its_record_had_gone() {
    for binding in [&["--edge", "edge"][..], &[]] {
        let fleet = Fleet::builder().center_flags(&["--keep-expired-tokens", "2s"]).start(1).await;
        fleet.put("conf", "a", "1").await;
        let mut earlier = fleet.agent(&[0], "edge", "conf", &[]);
        acked(&fleet, "conf", 1).await;
        earlier.kill();
        let token = own_token(&fleet, &[binding, &["--ttl", "2s"]].concat()).await;
        eventually("its record goes", async || {
            !fleet.cli(&["token", "list"]).await.stdout.contains(&id(&token))
        })
        .await;
        fleet.put("conf", "a", "2").await;

        let mut agent = fleet.agent(&[0], "edge", "conf", &[]);
        is_refused(&fleet, "edge", "token_expired").await;
        fleet.cli(&["edges", "show", "edge"]).await.says("its token has expired");
        fleet.cli(&["status", "conf", "--why"]).await.says("its token has expired");
        // The successor is as short-lived, and a busy machine may let it expire too.
        eventually("it is back", async || {
            if fleet.cli(&["edges", "readmit", "edge"]).await.code == Some(0) {
                agent.respawn();
            }
            fleet.cli(&["status", "conf", "--wait", "100", "--timeout", "3s"]).await.code == Some(0)
        })
        .await;
        is_locked_out(&fleet, &token).await;
    }
}

#[tokio::test]
async fn readmission_after_a_revocation_serves_one_machine_and_leaves_the_old_token_dead() {
    let fleet = Fleet::start(1).await;
    fleet.put("conf", "a", "1").await;
    let token = own_token(&fleet, &["--edge", "edge"]).await;
    let _agent = fleet.agent(&[0], "edge", "conf", &[]);
    acked(&fleet, "conf", 1).await;
    fleet.cli(&["token", "revoke", "--edge", "edge"]).await.ok().says("revoked 1 token");
    is_refused(&fleet, "edge", "token_revoked").await;
    fleet.put("conf", "a", "2").await;

    // It may have been revoked for being stolen, and nothing tells the thief from the device.
    let advice = format!("--holding {}", id(&token));
    fleet.cli(&["edges", "readmit", "edge"]).await.exits(1).says(&advice);
    fleet.cli(&["edges", "readmit", "edge", "--holding", &id(&token)]).await.ok();
    acked(&fleet, "conf", 2).await;
    fleet.api().get_until("/v1/edges/edge", json!({"refusal": null})).await;
    is_locked_out(&fleet, &token).await;
    let thief = fleet.relay_api(0).with_token(&token);
    thief.post("/v1/token?edge=edge", &json!({"secret": "another machine's"})).await.expect(401);
    // From now on the center knows the machine by its secret.
    fleet.cli(&["token", "revoke", "--edge", "edge"]).await.ok();
    fleet.cli(&["edges", "readmit", "edge"]).await.ok();
    fleet.cli(&["token", "revoke", "--edge", "nobody"]).await.exits(1).says("no token is bound");
}

#[tokio::test]
async fn token_that_was_stolen_and_replaced_by_hand_is_not_readmitted_by_mistake() {
    let fleet = Fleet::start(1).await;
    let stolen = own_token(&fleet, &["--edge", "edge"]).await;
    fleet.cli(&["token", "revoke", &id(&stolen)]).await.ok();
    fleet.token(&["--role", "edge", "--channel", "conf", "--edge", "edge"]).await;
    let _thief = fleet.agent(&[0], "edge", "conf", &[]);
    is_refused(&fleet, "edge", "token_revoked").await;
    fleet.cli(&["edges", "readmit", "edge"]).await.exits(1).says("--holding");
}

#[tokio::test]
async fn forbidden_channel_shows_at_the_center_and_can_be_added_from_there() {
    for (transport, binding) in [("websocket", &["--edge", "edge"][..]), ("sse", &[]), ("pull", &[])] {
        let fleet = Fleet::start(1).await;
        fleet.put("firmware", "a", "1").await;
        own_token(&fleet, binding).await;
        let _agent = fleet.agent(&[0], "edge", "firmware", &["--transport", transport]);
        is_refused(&fleet, "edge", "forbidden").await;
        fleet.cli(&["edges", "show", "edge"]).await.says("for firmware");
        let scoped = fleet.token(&["--role", "viewer", "--channel", "conf"]).await;
        fleet.center.http().with_token(&scoped).get("/v1/edges/edge").await.expect(404);
        fleet.cli(&["edges", "readmit", "edge", "--channel", "firmware"]).await.ok();
        acked(&fleet, "firmware", 1).await;
    }
}

#[tokio::test]
async fn refused_agent_tries_ever_more_slowly() {
    let (fleet, mut agent) = fleet_with_agent(&[]).await;
    fleet.cli(&["token", "revoke", &id(&fleet.edge_token)]).await.ok();
    agent.logs("(token_revoked)").await;
    let pauses = eventually_some("it has tried four times", async || {
        let log = agent.log();
        let pauses = log.lines().filter_map(|line| line.split_once("retrying in ")?.1.split_once(' '));
        Some(pauses.map(|(pause, _)| pause.to_owned()).collect::<Vec<_>>()).filter(|all| all.len() >= 4)
    });
    let seconds: f64 = pauses.await[3].trim_end_matches('s').parse().unwrap();
    assert!(seconds >= 4.0, "{seconds}");
}
