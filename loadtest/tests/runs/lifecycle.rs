use std::fs;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};

use crate::{EXECUTABLE, command};

/// A run that is under way, with the process ids of its children.
fn long_run(temporary: &Path) -> (Child, Vec<String>) {
    let mut run =
        command("--edges 20 --rounds 1000").env("TMPDIR", temporary).stderr(Stdio::piped()).spawn().unwrap();
    let mut progress = BufReader::new(run.stderr.as_mut().unwrap()).lines().map(Result::unwrap);
    assert!(progress.any(|line| line.contains("round 1 of")));
    let parent_line = format!("\nPPid:\t{}\n", run.id());
    let pids = fs::read_dir("/proc").unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let children: Vec<_> = pids.filter(|pid| status(pid).contains(&parent_line)).collect();
    assert_eq!(children.len(), 7, "a center, two relays, two floors and two generators");
    (run, children)
}

fn status(pid: &str) -> String {
    fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default()
}

fn has_ended(pid: &str) -> bool {
    let status = status(pid);
    status.is_empty() || status.contains("\nState:\tZ")
}

#[test]
fn ctrl_c_leaves_no_process_and_no_file() {
    let temporary = tempfile::tempdir().unwrap();
    let (mut run, children) = long_run(temporary.path());
    kill_process(Pid::from_child(&run), Signal::INT).unwrap();
    assert_eq!(run.wait().unwrap().code(), Some(130));
    assert!(children.iter().all(|pid| has_ended(pid)));
    assert_eq!(fs::read_dir(temporary.path()).unwrap().count(), 0);
}

#[test]
fn children_die_with_a_killed_conductor() {
    let temporary = tempfile::tempdir().unwrap();
    let (mut run, children) = long_run(temporary.path());
    run.kill().unwrap();
    run.wait().unwrap();
    let deadline = Instant::now() + Duration::from_secs(30);
    while !children.iter().all(|pid| has_ended(pid)) {
        assert!(Instant::now() < deadline, "a child outlived the conductor");
        std::thread::sleep(Duration::from_millis(10));
    }
}

#[test]
fn run_past_the_open_file_limit_is_refused_with_what_to_raise() {
    let script = r#"ulimit -n 2000 && exec "$0" --edges 4000 --relays 1"#;
    let output = Command::new("sh").args(["-c", script, EXECUTABLE]).output().unwrap();
    let error = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(error.contains("raise `ulimit -Hn` to 4500, or use --relays 3"), "{error}");
}

#[test]
fn flags_that_make_no_run_are_usage_errors() {
    for (arguments, cause) in [
        ("--transports ws,quic", "\"quic\" is not a transport"),
        ("--scenario relay-kill --relays 1", "--relays 2 or more"),
        ("--scenario offline --rate 5", "--rate is for"),
        ("--peers --transports sse", "WebSocket alone"),
        ("--url http://127.0.0.1:1", "--token-file"),
    ] {
        let output = command(arguments).output().unwrap();
        let error = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.code() == Some(2) && error.contains(cause), "{arguments}: {error}");
    }
}
