//! Flags that choose whom a wait counts, and those that only look like a choice of who gets a publish.

use serde_json::json;

use crate::fleet::Fleet;

const PUBLISHING_COMMANDS: [&str; 6] = [
    "put conf a 3",
    "delete conf a",
    "push conf src",
    "rollback conf",
    "history erase conf --before 2",
    "send commands wipe",
];

#[tokio::test]
async fn flags_that_look_like_targeting_are_refused_and_nothing_is_published() {
    let fleet = Fleet::start(0).await;
    fleet.put("conf", "a", "1").await;
    fleet.put("conf", "a", "2").await;
    fleet.file("src/a", "3");
    for command in PUBLISHING_COMMANDS {
        for (flags, advice) in [
            ("--edge till-01 --wait 100", "use --wait-label or --wait-edge"),
            ("--label site=oslo", "use --wait-label or --wait-edge"),
            ("--wait-edge till-01", "need --wait"),
            ("--wait-label site=oslo", "need --wait"),
        ] {
            let args: Vec<&str> = command.split(' ').chain(flags.split(' ')).collect();
            fleet.cli(&args).await.exits(2).says(advice);
        }
    }
    assert_eq!(fleet.status("conf").await["version"], 2);
    fleet.api().get("/v1/channels/commands").await.refused(404, "not_found");
}

#[tokio::test]
async fn narrowed_wait_counts_only_those_edges_and_says_that_all_get_the_version() {
    let fleet = Fleet::start(1).await;
    fleet.put("conf", "a", "1").await;
    let _chosen = fleet.agent(&[0], "till-01", "conf", &["--label", "site=oslo"]);
    // This edge never answers, so a wait that counted it could not pass.
    let mut silent = fleet.subscribed(0, "till-02", "conf").await;
    silent.update().await;
    fleet.status_becomes("conf", json!({"acked": 1, "pending": 1})).await;

    for (value, flag) in [("2", "--wait-edge=till-01"), ("3", "--wait-label=site=oslo")] {
        let run = fleet.cli(&["put", "conf", "a", value, "--wait", "100", flag]).await;
        run.ok().says("1 of 1 edge").says("It goes to every edge of conf");
    }
    fleet.status_becomes("conf", json!({"version": 3, "acked": 1, "total": 2})).await;
    let typo = ["put", "conf", "a", "4", "--wait", "100", "--wait-edge", "typo", "--timeout", "100ms"];
    fleet.cli(&typo).await.exits(3).says("never had");
}
