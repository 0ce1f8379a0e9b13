//! `deltafan dev`, and the commands that it prints.

use std::path::Path;
use std::process::Command;

use serde_json::json;
use tempfile::TempDir;

use crate::fleet::{DELTAFAN, Http, Process, Run, command, eventually, read_tree};

/// A demo fleet, and a new shell into which its exports are pasted.
pub(super) struct Demo {
    process: Process,
    banner: String,
    /// Its temporary directory lies in here, under a name that needs quoting.
    pub(super) dir: TempDir,
}

impl Demo {
    pub(super) async fn start(edges: &str) -> Self {
        let dir = tempfile::Builder::new().prefix("it's a $dir").tempdir().unwrap();
        let mut dev = command(DELTAFAN, &["dev", "--edges", edges, "--http", "127.0.0.1:0"]);
        dev.env("TMPDIR", dir.path()).env("DELTAFAN_KEYS", dir.path().join("not-for-the-demo"));
        let mut process = Process::spawn("dev", dev);
        process.prints("The fleet is ready").await;
        Self { banner: process.stdout(), process, dir }
    }

    fn lines_starting(&self, start: &str) -> Vec<&str> {
        self.banner.lines().filter(|line| line.starts_with(start)).collect()
    }

    pub(super) fn shell(&self, script: &str) -> Command {
        let script = format!("{}\n{script}", self.lines_starting("  export ").join("\n"));
        let mut shell = command("sh", &["-ec", &script]);
        shell.env("PATH", "/usr/bin:/bin").current_dir(self.dir.path());
        shell
    }

    fn api_from_dashboard_link(&self) -> Http {
        let link = self.lines_starting("Dashboard: ")[0].trim_start_matches("Dashboard: ");
        let (url, token) = link.split_once("/#token=").unwrap();
        Http::new(url).with_token(token)
    }
}

fn has_file(dir: &Path, ending: &str, content: &str) -> bool {
    read_tree(dir).iter().any(|(name, bytes)| name.ends_with(ending) && bytes == content.as_bytes())
}

#[tokio::test]
async fn printed_commands_work_in_another_shell_and_exit_leaves_nothing() {
    let mut demo = Demo::start("6").await;
    let commands = demo.lines_starting("  deltafan ");
    assert_eq!(commands.len(), 6, "{}", demo.banner);
    for line in commands {
        if line.contains(" agent ") {
            let mut agent = Process::spawn("agent", demo.shell(&format!("exec {line}")));
            eventually("the agent has the flag", async || has_file(demo.dir.path(), "/flags/checkout", "on"))
                .await;
            agent.terminate().await;
        } else if line.contains("--rollout") {
            Run::of(demo.shell(line)).await.exits(3).says("rolled back in wave 1").says("check failed");
        } else {
            Run::of(demo.shell(line)).await.ok();
        }
    }
    assert!(demo.process.terminate().await.success());
    assert_eq!(std::fs::read_dir(demo.dir.path()).unwrap().count(), 0);
    assert_eq!(demo.process.log(), "");
}

#[tokio::test]
async fn dashboard_link_signs_in_to_a_fleet_with_something_to_see() {
    let demo = Demo::start("6").await;
    let api = demo.api_from_dashboard_link();
    assert!(api.get("/").await.expect(200).text().contains("<html"));
    api.get_until(
        "/v1/relays",
        json!({"relays": [{"region": "eu", "edges": 3}, {"region": "us", "edges": 3}]}),
    )
    .await;
    api.get_until("/v1/channels/geoip/status", json!({"acked": 5, "failed": 1})).await;
    let versions = [json!({"version": 4}), json!({"restored": 1}), json!({"rolled_back": true}), json!({})];
    api.get_until("/v1/channels/waf/versions", json!({"versions": versions})).await;
}

#[tokio::test]
async fn fleet_without_edges_prints_commands_that_need_none() {
    let demo = Demo::start("0").await;
    for line in demo.lines_starting("  deltafan ").into_iter().filter(|line| !line.contains(" agent ")) {
        Run::of(demo.shell(line)).await.ok();
    }
}
