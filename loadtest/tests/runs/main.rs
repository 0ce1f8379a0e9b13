//! Small runs of the real load tester. They check what it delivers and reports, never how fast.

mod existing_deployment;
mod lifecycle;
mod scenarios;

use std::process::{Command, Output};

use serde_json::Value;

const EXECUTABLE: &str = env!("CARGO_BIN_EXE_deltafan-loadtest");

fn command(arguments: &str) -> Command {
    let mut command = Command::new(EXECUTABLE);
    command.args(arguments.split_whitespace());
    command
}

/// The JSON results of a run that must end with `exit_code`.
fn results(arguments: &str, exit_code: i32) -> Value {
    let Output { status, stdout, stderr } = command(arguments).arg("--json").output().unwrap();
    let (stdout, stderr) = (String::from_utf8_lossy(&stdout), String::from_utf8_lossy(&stderr));
    assert_eq!(status.code(), Some(exit_code), "{arguments}\n{stdout}\n{stderr}");
    serde_json::from_str(&stdout).unwrap_or_else(|_| panic!("no results:\n{stdout}\n{stderr}"))
}

/// Runs to success, and checks that each of `figures` was measured.
fn passes(arguments: &str, figures: &[&str]) -> Value {
    let results = results(arguments, 0);
    assert_eq!([&results["lost"], &results["repeated"], &results["wrong"]], [0, 0, 0]);
    for figure in figures {
        let value = figure.split('.').fold(&results, |object, name| &object[name]);
        assert!(value.as_f64().is_some_and(|value| value > 0.0), "{figure} is {value} in {results:#}");
    }
    results
}
