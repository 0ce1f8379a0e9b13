//! Lays out a program's help as a Markdown page.

use clap::builder::StyledStr;
use clap::{Arg, ArgAction, Command};

use super::row::{Row, prose, sentence};

/// The heading under which clap lists the flags that have none of their own.
const DEFAULT_HEADING: &str = "Options";
/// A help text indents its examples and lists by this.
const INDENT: &str = "  ";

/// The page for `program`: its own flags, and then a section for each of its subcommands.
pub(super) fn page(mut program: Command) -> String {
    // Building gives each subcommand its full name, which its usage line needs.
    program.build();
    let mut blocks = vec![format!("# Flags of `{}`", program.get_name())];
    blocks.extend(introduction(&program));
    for group in groups(program.get_arguments()) {
        blocks.push(format!("## {}", group.heading));
        blocks.push(table(&group.rows));
    }
    for command in subcommands(&program) {
        add_section(&mut blocks, command);
    }
    blocks.join("\n\n") + "\n"
}

/// Adds the section of a subcommand, and then those of its own subcommands.
fn add_section(blocks: &mut Vec<String>, command: &Command) {
    blocks.push(format!("## `{}`", command.get_bin_name().unwrap_or(command.get_name())));
    blocks.extend(introduction(command));
    // The global flags are listed once, with the program.
    for group in groups(command.get_arguments().filter(|arg| !arg.is_global_set())) {
        if group.heading != DEFAULT_HEADING {
            blocks.push(format!("### {}", group.heading));
        }
        blocks.push(table(&group.rows));
    }
    for inner in subcommands(command) {
        add_section(blocks, inner);
    }
}

fn subcommands(command: &Command) -> impl Iterator<Item = &Command> {
    command.get_subcommands().filter(|inner| !inner.is_hide_set() && inner.get_name() != "help")
}

/// Says what the command does, and shows its usage line and its examples.
fn introduction(command: &Command) -> Vec<String> {
    let mut blocks = Vec::new();
    if let Some(about) = command.get_long_about().or(command.get_about()) {
        blocks.extend(about.to_string().split("\n\n").map(sentence));
    }
    blocks.push(format!("```text\n{}\n```", command.clone().render_usage()));
    let before = command.get_before_long_help().or(command.get_before_help());
    let after = command.get_after_long_help().or(command.get_after_help());
    blocks.extend(before.into_iter().chain(after).flat_map(free_text));
    blocks
}

/// Turns the text around a command's flags into blocks. Indented lines become code, and the rest prose.
fn free_text(text: &StyledStr) -> Vec<String> {
    let text = text.to_string();
    let lines: Vec<&str> = text.lines().collect();
    let is_code = |line: &str| line.starts_with(INDENT);
    let mut blocks = Vec::new();
    let paragraphs = lines.split(|line| line.is_empty());
    for run in paragraphs.flat_map(|lines| lines.chunk_by(|line, next| is_code(line) == is_code(next))) {
        if is_code(run[0]) {
            let code: Vec<&str> = run.iter().map(|line| &line[INDENT.len()..]).collect();
            blocks.push(format!("```text\n{}\n```", code.join("\n")));
        } else {
            blocks.push(prose(&run.join(" ")));
        }
    }
    blocks
}

/// The flags under one heading of `--help`.
struct Group<'a> {
    heading: &'a str,
    rows: Vec<Row>,
}

/// Sorts flags under their headings, in the order of `--help`.
fn groups<'a>(args: impl Iterator<Item = &'a Arg>) -> Vec<Group<'a>> {
    let mut args: Vec<&Arg> = args.filter(|arg| is_listed(arg)).collect();
    args.sort_by_key(|arg| !arg.is_positional());
    let mut groups = vec![Group { heading: DEFAULT_HEADING, rows: Vec::new() }];
    for arg in args {
        let heading = arg.get_help_heading().unwrap_or(DEFAULT_HEADING);
        match groups.iter_mut().find(|group| group.heading == heading) {
            Some(group) => group.rows.push(Row::of(arg)),
            None => groups.push(Group { heading, rows: vec![Row::of(arg)] }),
        }
    }
    groups.retain(|group| !group.rows.is_empty());
    groups
}

fn is_listed(arg: &Arg) -> bool {
    !arg.is_hide_set() && !matches!(arg.get_action(), ArgAction::Help | ArgAction::Version)
}

/// A table of flags. It leaves out a column in which every cell would be empty.
fn table(rows: &[Row]) -> String {
    let has_variables = rows.iter().any(|row| !row.variable.is_empty());
    let has_defaults = rows.iter().any(|row| !row.default.is_empty());
    let line = |flag: &str, variable: &str, default: &str, meaning: &str| {
        let cells =
            [Some(flag), has_variables.then_some(variable), has_defaults.then_some(default), Some(meaning)];
        let cells: Vec<String> = cells.into_iter().flatten().map(|cell| cell.replace('|', "\\|")).collect();
        format!("| {} |", cells.join(" | "))
    };
    let mut lines = vec![line("Flag", "Variable", "Default", "Meaning"), line("---", "---", "---", "---")];
    lines.extend(rows.iter().map(|row| line(&row.flag, &row.variable, &row.default, &row.meaning)));
    lines.join("\n")
}
