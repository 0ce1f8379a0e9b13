//! Runs the `sh` blocks of the README and the first pages of the manual, as a reader would paste them.
//!
//! A page marks a block as `shell` if it cannot run against the demo fleet.

use std::os::unix::process::CommandExt;
use std::path::Path;

use rustix::process::{Pid, Signal, kill_process_group};

use super::dev::Demo;
use crate::fleet::{Process, free_port};

/// What a reader does before pasting the rest: build, test, and start the demo that is already running here.
const PREPARATION: [&str; 5] = ["git clone ", "cd deltafan", "cargo ", "scripts/", "deltafan dev"];

/// One script of the page's blocks. A line that ends in `# exits N` must do just that.
fn script_of(page: &str) -> String {
    let text =
        std::fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(page)).unwrap();
    let blocks = text.split("```sh\n").skip(1).map(|rest| rest.split_once("```").unwrap().0);
    let mut script = String::new();
    for line in blocks.collect::<String>().replace("\\\n", "").lines() {
        if PREPARATION.iter().any(|start| line.starts_with(start)) {
            continue;
        }
        script += &match line.split_once("# exits ") {
            Some((command, code)) => format!("code=0; {command} || code=$?; test $code = {}\n", &code[..1]),
            None => format!("{line}\n"),
        };
    }
    assert!(script.contains("deltafan "), "{page} shows no command");
    [7400, 7401, 7410].iter().fold(script, |script, port| {
        script.replace(&format!("127.0.0.1:{port}"), &format!("127.0.0.1:{}", free_port()))
    })
}

/// Ends whatever the script left in the background.
struct Group(Pid);

impl Drop for Group {
    fn drop(&mut self) {
        let _ = kill_process_group(self.0, Signal::KILL);
    }
}

async fn follow(page: &str) {
    let mut script = script_of(page);
    // The pages leave the center on its default ports, which a test cannot count on.
    let address_after =
        |text: &str| script.split_once(text).map(|(_, rest)| rest.split([' ', '\n']).next().unwrap());
    if let (Some(http), Some(quic)) = (address_after("DELTAFAN_URL=http://"), address_after("--center ")) {
        script = format!("export DELTAFAN_HTTP={http} DELTAFAN_QUIC={quic}\n{script}");
    }
    let demo = Demo::start("6").await;
    std::fs::write(demo.dir.path().join("page.sh"), script).unwrap();
    let mut shell = demo.shell("exec bash -ex -o pipefail page.sh");
    shell.process_group(0);
    let mut shell = Process::spawn(page, shell);
    let _group = Group(Pid::from_raw(shell.pid().cast_signed()).unwrap());
    assert!(shell.exit().await.success());
}

#[tokio::test]
async fn commands_of_getting_started_work() {
    follow("docs/start/getting-started.md").await;
}

#[tokio::test]
async fn commands_of_the_publishing_guide_work() {
    follow("docs/guides/publishing.md").await;
}

#[tokio::test]
async fn commands_of_the_rollout_guide_work() {
    follow("docs/guides/rollouts.md").await;
}

#[tokio::test]
async fn commands_of_the_message_guide_work() {
    follow("docs/guides/messages.md").await;
}

#[tokio::test]
async fn commands_of_the_command_line_page_work() {
    follow("docs/reference/cli.md").await;
}

#[tokio::test]
async fn commands_of_the_readme_work() {
    follow("README.md").await;
}
