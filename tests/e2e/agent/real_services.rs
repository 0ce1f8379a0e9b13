//! Real input, and a real service behind the agent.

use super::*;

const RULES: &str = "/usr/share/modsecurity-crs/rules";

#[tokio::test]
async fn firewall_rules_arrive_byte_for_byte_and_a_returning_agent_fetches_only_the_difference() {
    let rules = read_tree(RULES);
    assert!(rules.len() > 30, "install Debian's modsecurity-crs, as scripts/test does");
    let fleet = Fleet::start(2).await;
    let mut agents =
        [(0, "east"), (1, "west"), (1, "away")].map(|(relay, edge)| fleet.agent(&[relay], edge, "waf", &[]));
    for edge in ["east", "west", "away"] {
        fleet.api().get_until(&format!("/v1/edges/{edge}"), json!({"online": true})).await;
    }

    fleet.cli(&["push", "waf", RULES, "--wait", "100"]).await.ok();
    for edge in ["east", "west", "away"] {
        assert!(read_tree(fleet.path(edge)) == rules, "{edge} differs");
    }

    assert!(agents[2].terminate().await.success());
    fleet.status_becomes("waf", json!({"acked": 3})).await;
    fleet.api().get_until("/v1/edges/away", json!({"online": false})).await;
    let mut edited = rules.clone();
    edited.pop_last();
    edited.values_mut().next().unwrap().extend(b"# edited\n");
    write_tree(
        fleet.path("edited"),
        &edited.iter().map(|(name, text)| (name.as_str(), text)).collect::<Vec<_>>(),
    );
    fleet.cli(&["push", "waf", "edited", "--wait", "100", "--of", "online"]).await.ok();
    assert!(read_tree(fleet.path("east")) == edited && read_tree(fleet.path("away")) == rules);

    agents[2].respawn();
    fleet.status_becomes("waf", json!({"version": 2, "acked": 3})).await;
    Run::of(command("diff", &["-r", &fleet.path("edited"), &fleet.path("away")])).await.ok();
    let line = "received a delta version=2 keys=2 bytes=";
    agents[2].logs(line).await;
    let log = agents[2].log();
    let bytes: usize = log.split(line).nth(1).unwrap().lines().next().unwrap().parse().unwrap();
    assert!(bytes < 300, "{bytes}");
}

#[tokio::test]
async fn nginx_serves_a_good_configuration_and_survives_a_broken_one() {
    let fleet = Fleet::start(1).await;
    let nginx =
        Nginx::start(&format!("server {{ listen {{listen}}; include {}/*.conf; }}", fleet.path("edge")))
            .await;
    // The same server, reading the staged copy in place of the live one.
    let check = format!(
        r#"sed "s|{live}|$DELTAFAN_DIR|" '{dir}/nginx.conf' > '{dir}/staged.conf' && {test}"#,
        live = fleet.path("edge"),
        dir = nginx.dir().display(),
        test = nginx.shell_line("-t").replace("nginx.conf", "staged.conf"),
    );
    let _agent =
        fleet.agent(&[0], "edge", "site", &["--check", &check, "--reload", &nginx.shell_line("-s reload")]);
    let push = async |configuration: &str| {
        fleet.file("source/site.conf", configuration);
        fleet.cli(&["push", "site", "source", "--wait", "100"]).await
    };
    let serves = async |text: &str| {
        let answer = async || Some(nginx.http().try_get("/").await?.text());
        eventually(&format!("nginx serves {text}"), async || answer().await.as_deref() == Some(text)).await;
    };

    push("location / { return 200 one; }").await.ok();
    serves("one").await;
    // After a reload, nginx lets its old worker take connections beside the new one for another 100 ms.
    let master = std::fs::read_to_string(nginx.dir().join("nginx.pid")).unwrap().trim().to_owned();
    eventually("the old worker has gone", async || {
        let workers = std::fs::read_to_string(format!("/proc/{master}/task/{master}/children")).unwrap();
        workers.split_whitespace().count() == 1
    })
    .await;

    push("location / { retrun 200 two; }").await.exits(3).says("unknown directive").says("retrun");
    assert_eq!(nginx.http().get("/").await.text(), "one");
    assert_eq!(files(&fleet, "edge"), json!({"site.conf": "location / { return 200 one; }"}));

    push("location / { return 200 three; }").await.ok();
    serves("three").await;
}
