//! The recipes for those who publish.

use serde_json::json;

use super::{blocks, run, start};
use crate::fleet::*;

#[tokio::test]
async fn pipeline_publishes_by_the_policy_and_an_admin_gets_past_its_rollout() {
    let fleet = Fleet::start(1).await;
    let [set_up, jobs] = blocks(&fleet, "Publishing from CI");
    let [emergency] = blocks(&fleet, "An emergency change");
    run(&fleet, "mkdir rules; echo 1 > rules/a.json; seq 100 > rules/list").await;
    run(&fleet, &set_up.replace("--bake 2m", "--bake 100ms")).await;
    let _agent = fleet.agent(&[0], "edge", "waf", &["--label", "env=canary"]);
    fleet.status_becomes("waf", json!({"acked": 1})).await;

    let job = "export DELTAFAN_TOKEN=$(cat ci.token); git() { echo a commit; }";
    run(&fleet, &format!("{job}; echo 2 > rules/a.json\n{jobs}")).await;
    fleet.status_becomes("waf", json!({"version": 2, "acked": 1})).await;

    let _job = start(&fleet, "deltafan put waf a.json 3 --rollout 'env=canary,10%,100%' --bake 1h");
    fleet.status_becomes("waf", json!({"version": 3, "acked": 1})).await;
    run(&fleet, &emergency).await;
    let held = run(&fleet, "deltafan get waf a.json; deltafan get waf mode").await;
    assert_eq!(held.stdout.trim(), "2\nblock");
}

#[tokio::test]
async fn secret_reaches_its_machine_and_is_replaced_and_erased() {
    let fleet = Fleet::start(1).await;
    let [set_up, agent] = blocks(&fleet, "A secret");
    fleet.file("password", "old");
    run(&fleet, &set_up).await;
    let agent = agent.replace("/var/lib/", "").replace("--owner shop", "");
    let _agent = start(&fleet, &agent.replace("systemctl reload shop", "true"));
    fleet.status_becomes("db", json!({"acked": 1})).await;

    run(&fleet, "deltafan put db password new --wait 100; deltafan history erase db --before 2 --wait 100")
        .await;
    assert_eq!(run(&fleet, "stat -c %a db/password; cat db/password").await.stdout, "600\nnew");
    fleet.api().get("/v1/channels/db/keys/password?version=1").await.refused(410, "version_gone");
}
