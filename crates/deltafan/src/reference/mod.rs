//! Generates the manual's four pages of flags from the programs' own grammars, and tests that they are current.
//!
//! The pages show what `--help` shows, so a flag is described in one place only: its doc comment.

mod markdown;
mod row;

use std::fs;
use std::path::Path;

use clap::{Args as _, Command};
use deltafan_server::settings::command_of;

const UPDATE_VARIABLE: &str = "UPDATE_REFERENCE";
const UPDATE_COMMAND: &str = "UPDATE_REFERENCE=1 cargo test -p deltafan --lib reference";

/// Compares a page in `docs/reference` with `program`'s grammar, or rewrites the page if that was asked for.
fn assert_current(file_name: &str, program: Command) {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../docs/reference").join(file_name);
    let notice =
        format!("<!-- This page is generated. Change the help texts, then run: {UPDATE_COMMAND} -->");
    let generated = format!("{notice}\n\n{}", markdown::page(program));
    if std::env::var_os(UPDATE_VARIABLE).is_some() {
        fs::write(&path, &generated).unwrap();
    }
    let stored = fs::read_to_string(&path).unwrap_or_default();
    assert!(stored == generated, "docs/reference/{file_name} is not current. Run: {UPDATE_COMMAND}");
}

#[test]
fn the_page_of_the_centers_flags_is_current() {
    assert_current("flags-center.md", command_of::<deltafan_center::Config>());
}

#[test]
fn the_page_of_the_relays_flags_is_current() {
    assert_current("flags-relay.md", command_of::<deltafan_relay::Config>());
}

#[test]
fn the_page_of_the_agents_flags_is_current() {
    assert_current("flags-agent.md", deltafan_agent::Args::augment_args(Command::new("deltafan-agent")));
}

#[test]
fn the_page_of_the_commands_flags_is_current() {
    // `deltafan agent` is the same program as `deltafan-agent`, so a link stands for its flags.
    let link = Command::new("agent")
        .about("Run the agent, with [the flags of `deltafan-agent`](flags-agent.md)")
        .override_usage("deltafan agent [OPTIONS]");
    let replace_agent = |command: Command| if command.get_name() == "agent" { link.clone() } else { command };
    assert_current("flags-deltafan.md", crate::commands::grammar().mut_subcommands(replace_agent));
}
