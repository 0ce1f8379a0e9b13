//! `results --wait`: waiting for one message.

use serde_json::json;

use crate::fleet::Fleet;

#[tokio::test]
async fn wait_for_one_message_ends_when_that_has_run_and_exits_3_if_it_has_not() {
    let fleet = Fleet::start(1).await;
    // The command for `/slow` runs until the test lets it end.
    let exec = format!(
        "if grep -q slow; then until [ -e {} ]; do sleep 0.05; done; fi; echo purged",
        fleet.path("go")
    );
    let _agent = fleet.agent(&[0], "cache-1", "purges", &["--exec", &exec]);
    fleet.cli(&["send", "purges", "/quick", "--wait", "100"]).await.ok();
    fleet.cli(&["send", "purges", "/slow"]).await.ok();

    fleet.cli(&["results", "purges", "1", "--wait", "100"]).await.ok().says("message 1: 1 ran");
    let impatient = ["results", "purges", "2", "--wait", "100", "--timeout", "100ms", "--json"];
    let unfinished = fleet.cli(&impatient).await.exits(3).says("has not reached 100%").json();
    assert_eq!(unfinished["pending"], 1);
    assert_eq!(unfinished["status"]["reached"], json!(false));

    let mut patient = fleet.spawn(&["results", "purges", "2", "--wait", "100"]);
    fleet.file("go", "");
    patient.prints("message 2: 1 ran").await;
    assert!(patient.exit().await.success());
    fleet.cli(&["results", "purges", "3", "--wait", "100"]).await.exits(1).says("no message 3");
}
