//! What a rollback undoes, and whose work that is.

use serde_json::json;

use crate::fleet::{Fleet, Process, Run};

/// Three publishers, and one edge that rejects any content whose key `rule` is `bad`.
struct Team {
    fleet: Fleet,
    _agent: Process,
}

impl Team {
    async fn start() -> Self {
        let fleet = Fleet::start(1).await;
        for name in ["alice", "bob", "carol"] {
            let token = fleet.token(&["--role", "publisher", "--channel", "*", "--name", name]).await;
            fleet.file(name, token);
        }
        fleet.put("waf", "rule", "good").await;
        let agent = fleet.agent(&[0], "edge", "waf", &["--check", "! grep -q bad \"$DELTAFAN_DIR/rule\""]);
        fleet.status_becomes("waf", json!({"acked": 1})).await;
        Self { fleet, _agent: agent }
    }

    async fn run(&self, author: &str, command: &str) -> Run {
        let args: Vec<&str> = command.split(' ').chain(["--token-file", author]).collect();
        self.fleet.cli(&args).await
    }
}

#[tokio::test]
async fn bare_rollback_does_not_undo_several_authors_changes_and_a_named_one_lists_them() {
    let team = Team::start().await;
    team.run("bob", "put waf rule bad --wait 100").await.exits(3);
    team.run("alice", "put waf limit 10 --wait 100").await.exits(3);
    team.run("carol", "put waf banner hello --wait 100").await.exits(3);

    let listed = "version 4 by carol, version 3 by alice, version 2 by bob";
    team.run("bob", "rollback waf").await.exits(1).says("(alice, bob, carol)").says(listed).says("--to 1");
    team.fleet.api().post("/v1/channels/waf/rollback", &json!({})).await.refused(409, "several_authors");
    assert_eq!(team.fleet.status("waf").await["version"], 4);

    team.run("bob", "rollback waf --to 1 --wait 100").await.ok().says(&format!("undoing {listed}"));
    let event = team.fleet.event("version.restored").await;
    assert!(event["text"].as_str().unwrap().ends_with(listed), "{event}");
    assert_eq!(event["details"]["undone"]["versions"][1], json!({"version": 3, "author": "alice"}));
}

#[tokio::test]
async fn repeated_bare_rollback_goes_back_one_author_at_a_time_also_after_a_restart() {
    let mut team = Team::start().await;
    team.run("alice", "put waf limit 10").await.ok();
    team.run("carol", "put waf banner hello").await.ok();
    team.run("bob", "rollback waf").await.ok().says("with the content of 2, undoing version 3 by carol");

    team.fleet.center.restart().await;
    team.fleet.center.ready().await;
    let reply = team.run("bob", "rollback waf --json").await.ok().json();
    assert_eq!(reply["restored"], 1);
    assert_eq!(reply["undone"]["count"], 3);
    assert_eq!(reply["undone"]["versions"][2], json!({"version": 2, "author": "alice"}));
}

#[tokio::test]
async fn failed_rollout_that_goes_back_past_other_peoples_versions_names_them() {
    let team = Team::start().await;
    team.run("bob", "put waf rule bad --wait 100").await.exits(3);
    team.run("alice", "put waf limit 10 --wait 100").await.exits(3);
    let listed = "this undid version 4 by carol, version 3 by alice, version 2 by bob";
    team.run("carol", "put waf banner hello --rollout 100%").await.exits(3).says(listed);
    assert_eq!(team.fleet.event("version.restored").await["details"]["undone"]["count"], 3);
}

#[tokio::test]
async fn long_list_of_undone_versions_is_cut_and_says_so() {
    let fleet = Fleet::start(0).await;
    for value in 1..=24 {
        fleet.put("waf", "rule", &value.to_string()).await;
    }
    fleet.cli(&["rollback", "waf", "--to", "1"]).await.ok().says("version 5 by admin").says(", and 3 more");
}
