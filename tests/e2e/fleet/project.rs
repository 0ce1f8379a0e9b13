//! The repository's own files, and the outside programs that check or run them.

use std::process::Command;

use super::command;

/// The absolute path of a file in the repository.
pub(crate) fn project_path(relative: &str) -> String {
    format!("{}/../../{relative}", env!("CARGO_MANIFEST_DIR"))
}

pub(crate) fn project_text(relative: &str) -> String {
    std::fs::read_to_string(project_path(relative)).unwrap_or_else(|error| panic!("{relative}: {error}"))
}

/// A program that `scripts/install-test-tools` installs, such as `helm`, or `python3` with the pinned packages.
pub(crate) fn tool(program: &str, args: &[&str]) -> Command {
    let tools = project_path("target/tools");
    let mut command = command(program, args);
    command
        .env("PATH", format!("{tools}/python/bin:{tools}/bin:{}:/usr/sbin", std::env::var("PATH").unwrap()));
    command
}
