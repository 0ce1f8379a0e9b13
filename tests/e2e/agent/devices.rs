//! Enrolment from one image, and labels that are changed at the center.

use super::*;

const SCOPE: [&str; 6] =
    ["--channel", "shared", "--channel", "site.{label.site}", "--channel", "device.{edge}"];

async fn make_image(fleet: &Fleet, flags: &[&str]) -> String {
    let token = fleet.token(&[&["--role", "enroll"], &SCOPE[..], flags].concat()).await;
    fleet.file("image.token", &token);
    token
}

fn boot(fleet: &Fleet, edge: &str, flags: &[&str]) -> Process {
    let image =
        ["--token-file", "image.token", "--overlay", "site.{label.site}", "--overlay", "device.{edge}"];
    fleet.agent(&[0], edge, "shared", &[&image, flags].concat())
}

/// As a stock client would.
async fn trade(fleet: &Fleet, token: &str, query: &str, secret: &str) -> Reply {
    let body = json!({"secret": format!("{secret:>16}")});
    fleet.relay_api(0).with_token(token).post(&format!("/v1/token?{query}"), &body).await
}

async fn traded(fleet: &Fleet, token: &str, query: &str, secret: &str) -> String {
    trade(fleet, token, query, secret).await.expect(200).json()["token"].as_str().unwrap().to_owned()
}

async fn pull(fleet: &Fleet, token: &str, channel: &str) -> u16 {
    fleet.relay_api(0).with_token(token).get(&format!("/v1/channels/{channel}/updates?since=0")).await.status
}

async fn publish_sites(fleet: &Fleet) {
    fleet.put("shared", "firmware", "2.0").await;
    fleet.put("site.oslo", "site", "oslo").await;
    fleet.put("site.oslo", "only-oslo", "").await;
    fleet.put("site.bergen", "site", "bergen").await;
}

#[tokio::test]
async fn twenty_devices_enrol_from_one_image_and_one_moves_to_another_site() {
    let fleet = Fleet::start(1).await;
    publish_sites(&fleet).await;
    let image = make_image(&fleet, &["--label", "site=oslo"]).await;
    let ids: Vec<_> = (0..20).map(|number| format!("till-{number}")).collect();
    let mut devices: Vec<_> = ids.iter().map(|edge| boot(&fleet, edge, &[])).collect();
    for edge in &ids {
        acked(&fleet, &format!("device.{edge}"), fleet.put(&format!("device.{edge}"), "own", edge).await)
            .await;
        files_become(&fleet, edge, json!({"firmware": "2.0", "site": "oslo", "only-oslo": "", "own": edge}))
            .await;
    }
    fleet.status_becomes("site.oslo", json!({"acked": 20})).await;
    fleet.cli(&["token", "list", "--role", "enroll"]).await.says("used 20 of 100000 times");

    // Devices that have enrolled need the image's token no more, even after a restart or with a new one.
    fleet.cli(&["token", "revoke", &id(&image)]).await.ok();
    make_image(&fleet, &["--label", "site=nowhere"]).await;
    devices[8].respawn();
    devices[9].terminate().await;
    for edge in ["till-7", "till-9"] {
        fleet.cli(&["edges", "label", edge, "site=bergen"]).await.ok().says("site=bergen");
    }
    devices[9].respawn();
    for edge in ["till-7", "till-9"] {
        files_become(&fleet, edge, json!({"firmware": "2.0", "site": "bergen", "own": edge})).await;
    }
    fleet.cli(&["put", "site.oslo", "site", "Oslo", "--wait", "100"]).await.ok();
    fleet.status_becomes("site.oslo", json!({"acked": 18, "offline": 0})).await;
    fleet.status_becomes("site.bergen", json!({"acked": 2})).await;
    fleet.api().get_until("/v1/edges/till-7", json!({"labels": {"site": "bergen"}, "online": true})).await;
}

#[tokio::test]
async fn own_token_reads_only_its_channels_and_loses_its_old_site() {
    let mut fleet = Fleet::start(1).await;
    publish_sites(&fleet).await;
    let image = make_image(&fleet, &["--label", "site=*", "--label", "ring=stable"]).await;
    assert_eq!(pull(&fleet, &image, "shared").await, 403);
    let query = "edge=till&labels=site=oslo,ring=canary,more=1";
    let own = traded(&fleet, &image, query, "first").await;
    assert_eq!(claims_of(&own)["labels"], json!({"site": "oslo", "ring": "stable"}));
    assert_eq!(id(&traded(&fleet, &image, query, "first").await), id(&own), "a lost reply must cost no use");
    for (channel, status) in
        [("site.oslo", 200), ("device.till", 304), ("site.bergen", 403), ("device.other", 403)]
    {
        assert_eq!(pull(&fleet, &own, channel).await, status, "{channel}");
    }

    fleet.cli(&["edges", "label", "till", "site=trondheim"]).await.ok();
    fleet.cli(&["edges", "label", "till", "site=bergen", "--remove", "ring"]).await.ok();
    eventually("the old token is refused", async || pull(&fleet, &own, "site.oslo").await == 401).await;
    fleet.center.restart().await;
    eventually("the relay has the center", async || {
        trade(&fleet, &own, "edge=till", "thief").await.status == 401
    })
    .await;
    let moved = traded(&fleet, &own, "edge=till", "first").await;
    assert_eq!(claims_of(&moved)["labels"], json!({"site": "bergen"}));
    assert_eq!(
        [pull(&fleet, &moved, "site.oslo").await, pull(&fleet, &moved, "site.bergen").await],
        [403, 200]
    );

    // An operator who still has the first id must not be left with a false sense of safety.
    fleet.cli(&["token", "revoke", &id(&own)]).await.ok();
    eventually("the successor is refused", async || pull(&fleet, &moved, "site.bergen").await == 401).await;
    trade(&fleet, &own, "edge=till", "first").await.expect(401);
    trade(&fleet, &image, query, "first").await.expect(409);
    fleet.cli(&["edges", "label", "till", "site=oslo"]).await.exits(1).says("none that is not revoked");
}

#[tokio::test]
async fn device_without_a_site_waits_for_its_label() {
    let fleet = Fleet::start(1).await;
    publish_sites(&fleet).await;
    make_image(&fleet, &[]).await;
    let flags = ["--token-file", "image.token", "--label", "site=oslo"];
    let mut device = fleet.agent(&[0], "till", "site.{label.site}", &flags);
    device.logs("the token's labels name no channel site.{label.site}").await;
    fleet.cli(&["edges", "label", "till", "site=bergen"]).await.ok();
    files_become(&fleet, "till", json!({"site": "bergen"})).await;
}

#[tokio::test]
async fn second_machine_with_an_id_is_refused_in_plain_sight_until_the_first_is_forgotten() {
    let fleet = Fleet::start(1).await;
    publish_sites(&fleet).await;
    let image = make_image(&fleet, &[]).await;
    let mut first = boot(&fleet, "till", &[]);
    acked(&fleet, "shared", 1).await;
    let mut second = boot(&fleet, "till", &["--dir", "second"]);
    second.logs("(already_enrolled)").await;
    eventually("the operator sees it", async || {
        fleet.cli(&["edges", "--refused"]).await.stdout.contains("already_enrolled")
    })
    .await;
    fleet.cli(&["edges", "show", "till"]).await.says("a second machine was refused this id");
    assert_eq!(files(&fleet, "second"), json!({}));

    first.terminate().await;
    fleet.cli(&["forget", "till"]).await.ok();
    second.respawn();
    files_become(&fleet, "second", json!({"firmware": "2.0"})).await;
    first.respawn();
    first.logs("(token_revoked)").await;

    // Nor can an image pass for a server that got its token by hand, or shares one.
    fleet.token(&["--role", "edge", "--edge", "web-1", "--channel", "shared"]).await;
    let _sharing = fleet.subscribed(0, "web-2", "shared").await;
    fleet.api().get_until("/v1/edges/web-2", json!({"online": true})).await;
    for edge in ["edge=web-1", "edge=web-2"] {
        trade(&fleet, &image, edge, "any").await.expect(409);
    }
    fleet.cli(&["forget", "web-1"]).await.ok();
    traded(&fleet, &image, "edge=web-1", "any").await;
}

#[tokio::test]
async fn enrolment_is_limited_in_uses_and_rate_and_ends_with_revocation() {
    let fleet = Fleet::builder().center_flags(&["--enroll-rate", "2"]).start(1).await;
    let image = make_image(&fleet, &["--max-uses", "3"]).await;
    let enrol =
        async |image: &str, number: u32| trade(&fleet, image, &format!("edge=till-{number}"), "any").await;
    let outcome = async |image: &str, number| {
        eventually_some("the rate allows it", async || {
            Some(enrol(image, number).await.status).filter(|it| *it != 503)
        })
        .await
    };
    assert_eq!(
        [
            outcome(&image, 0).await,
            outcome(&image, 1).await,
            outcome(&image, 2).await,
            outcome(&image, 3).await
        ],
        [200, 200, 200, 403]
    );
    eventually("the rate is passed", async || enrol(&image, 3).await.text().contains("--enroll-rate")).await;
    eventually("the operator sees it", async || {
        fleet.cli(&["edges", "show", "till-3"]).await.stdout.contains("--max-uses")
    })
    .await;

    let leaked = make_image(&fleet, &[]).await;
    fleet.cli(&["token", "revoke", &id(&leaked)]).await.ok();
    assert_eq!(outcome(&leaked, 4).await, 401);
    for (flags, cause) in [
        ("--role enroll --channel a --edge e", "takes no edge id"),
        ("--role edge --channel a --max-uses 1", "only an enrolment token"),
        ("--role edge --channel a.{label.site}", "without the label site"),
    ] {
        fleet
            .cli(&[&["token", "create"], &flags.split(' ').collect::<Vec<_>>()[..]].concat())
            .await
            .exits(1)
            .says(cause);
    }
}

#[tokio::test]
async fn device_that_moves_runs_each_command_of_its_stay_once_and_none_from_before_it_came() {
    let fleet = Fleet::start(1).await;
    make_image(&fleet, &["--label", "site=oslo"]).await;
    let flags = ["--token-file", "image.token", "--exec", "cat >> ran; echo >> ran"];
    let _device = fleet.agent(&[0], "till", "site.{label.site}", &flags);
    let follows_only = async |expected: Value| {
        eventually(&format!("the till follows {expected}"), async || {
            let edge = fleet.api().get("/v1/edges/till").await.json();
            let channels = edge["channels"].as_array().into_iter().flatten();
            channels.map(|it| it["channel"].clone()).collect::<Value>() == expected
        })
        .await;
    };
    let arrives_at = async |site: &str| {
        let channel = format!("site.{site}");
        fleet.cli(&["send", &channel, "sent before it came"]).await.ok();
        fleet.cli(&["edges", "label", "till", &format!("site={site}")]).await.ok();
        follows_only(json!([channel])).await;
        fleet.cli(&["send", &channel, &format!("in {site}"), "--wait", "100"]).await.ok();
    };

    // Its first stay in Oslo ends before anything is published there.
    follows_only(json!(["site.oslo"])).await;
    for site in ["bergen", "oslo", "bergen"] {
        arrives_at(site).await;
    }
    fleet.cli(&["edges", "label", "till", "--remove", "site"]).await.ok();
    eventually("the till has left", async || {
        fleet.cli(&["agent", "status", "--dir", "till"]).await.stdout.contains("{label.site}")
    })
    .await;
    follows_only(json!([])).await;
    arrives_at("bergen").await;
    assert_eq!(lines(&fleet, "ran"), ["in bergen", "in oslo", "in bergen", "in bergen"]);
}

#[tokio::test]
async fn device_that_cannot_do_without_its_new_site_says_so_until_that_is_published() {
    let fleet = Fleet::start(1).await;
    publish_sites(&fleet).await;
    make_image(&fleet, &["--label", "site=oslo"]).await;
    let _device = boot(&fleet, "till", &["--check", r#"test -e "$DELTAFAN_DIR/site""#]);
    acked(&fleet, "shared", 1).await;
    fleet.cli(&["edges", "label", "till", "site=new"]).await.ok();
    rejected(&fleet, "shared", 1).await;
    fleet.cli(&["agent", "status", "--dir", "till"]).await.exits(1);
    acked(&fleet, "site.new", fleet.put("site.new", "site", "new").await).await;
    acked(&fleet, "shared", 1).await;
    assert_eq!(files(&fleet, "till"), json!({"firmware": "2.0", "site": "new"}));
}
