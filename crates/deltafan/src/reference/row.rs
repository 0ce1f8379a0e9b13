//! Describes one flag in Markdown.

use clap::Arg;

/// The cells of one flag's row in a table. A cell is empty if it does not apply.
pub(super) struct Row {
    pub(super) flag: String,
    pub(super) variable: String,
    pub(super) default: String,
    pub(super) meaning: String,
}

impl Row {
    pub(super) fn of(arg: &Arg) -> Self {
        let help = arg.get_long_help().or(arg.get_help());
        let mut help = help.unwrap_or_else(|| panic!("{arg} has no help text")).to_string();
        // Clap knows neither the servers' variables nor a default that is worked out at run time. The help
        // text notes those itself.
        let noted_variable = take_note(&mut help, "env");
        let noted_default = take_note(&mut help, "default");

        let own_variable = arg.get_env().map(|name| name.display().to_string());
        let variable = own_variable.or(noted_variable).map(|name| format!("`{name}`"));
        let default = noted_default.map(|note| prose(&note)).or_else(|| own_default(arg));
        let mut meaning = sentence(&help);
        if let Some(choices) = choices(arg) {
            meaning = format!("{meaning} {choices}");
        }
        Self {
            flag: spelling(arg),
            variable: variable.unwrap_or_default(),
            default: default.unwrap_or_default(),
            meaning,
        }
    }
}

/// Removes a note such as `[default: all]` from a help text, and returns what the note says.
fn take_note(help: &mut String, label: &str) -> Option<String> {
    let (before, rest) = help.split_once(&format!("[{label}: "))?;
    let (note, after) = rest.split_once(']')?;
    let note = note.to_owned();
    *help = format!("{}{after}", before.trim_end());
    Some(note)
}

/// The flag as one types it, such as `-m, --message TEXT`.
fn spelling(arg: &Arg) -> String {
    let short = arg.get_short().map(|letter| format!("-{letter}, ")).unwrap_or_default();
    let long_and_value = arg.to_string().replace(['<', '>'], "");
    format!("`{short}{long_and_value}`")
}

fn takes_a_value(arg: &Arg) -> bool {
    arg.get_num_args().is_some_and(|range| range.takes_values())
}

fn own_default(arg: &Arg) -> Option<String> {
    if arg.is_required_set() {
        return Some("required".to_owned());
    }
    let values: Vec<_> = arg.get_default_values().iter().map(|value| value.to_string_lossy()).collect();
    (takes_a_value(arg) && !values.is_empty()).then(|| format!("`{}`", values.join(",")))
}

/// A sentence that lists the flag's values, if it takes only certain words.
fn choices(arg: &Arg) -> Option<String> {
    let mut words = Vec::new();
    for value in arg.get_possible_values().iter().filter(|value| !value.is_hide_set()) {
        words.push(match value.get_help() {
            Some(help) => format!("`{}` ({})", value.get_name(), prose(&help.to_string())),
            None => format!("`{}`", value.get_name()),
        });
    }
    (takes_a_value(arg) && !words.is_empty()).then(|| format!("The values are {}.", words.join(", ")))
}

/// As [`prose`], with the final full stop that clap takes off a help text.
pub(super) fn sentence(text: &str) -> String {
    format!("{}.", prose(text.trim_end().trim_end_matches('.')))
}

/// Turns help text into one line of Markdown. What stands between backticks is code already.
pub(super) fn prose(text: &str) -> String {
    let one_line = text.split_whitespace().collect::<Vec<_>>().join(" ");
    let mut pieces = Vec::new();
    for (index, piece) in one_line.split('`').enumerate() {
        let is_code = index % 2 == 1;
        pieces.push(if is_code { piece.to_owned() } else { piece.split_inclusive(' ').map(word).collect() });
    }
    pieces.join("`")
}

/// Sets a flag or a variable as code, and escapes what Markdown would misread in any other word.
fn word(text: &str) -> String {
    let name = text.trim_end_matches([' ', '.', ',', ';', ':', ')']);
    let punctuation = &text[name.len()..];
    let is_variable =
        name.contains('_') && name.chars().all(|letter| letter.is_ascii_uppercase() || letter == '_');
    if name.starts_with("--") || is_variable {
        format!("`{name}`{punctuation}")
    } else {
        text.replace('*', "\\*").replace('<', "\\<")
    }
}

#[test]
fn a_row_takes_its_variable_and_default_from_the_notes_in_the_help() {
    let help = "Match * or `a*`, as --warm does. [default: half of --max-calls] [env: DELTAFAN_SIZE]";
    let mut command = clap::Command::new("server").arg(Arg::new("N").long("size").short('s').help(help));
    command.build();
    let row = Row::of(command.get_arguments().next().unwrap());
    assert_eq!(row.flag, "`-s, --size N`");
    assert_eq!(row.variable, "`DELTAFAN_SIZE`");
    assert_eq!(row.default, "half of `--max-calls`");
    assert_eq!(row.meaning, "Match \\* or `a*`, as `--warm` does.");
}
