//! Turns users' text, counts and times into something safe and easy to read.

use std::fmt::{Display, Write};

use deltafan_api::Timestamp;

/// Whether a terminal would obey the character and not show it. Controls do that, and so do the characters
/// that break or reorder a line.
fn is_command(character: char) -> bool {
    character.is_control() || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

fn escape_except(text: &str, kept: &[char]) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        if is_command(character) && !kept.contains(&character) {
            shown.extend(character.escape_default());
        } else {
            shown.push(character);
        }
    }
    shown
}

/// The text with everything that a terminal would obey spelled out, newlines included.
pub(crate) fn one_line(text: &str) -> String {
    escape_except(text, &[])
}

/// Like [`one_line`], but keeps newlines and tabs.
pub(crate) fn many_lines(text: &str) -> String {
    escape_except(text, &['\n', '\t'])
}

/// Like [`many_lines`], with each line indented so that none can pass for the program's own.
pub(crate) fn indented(text: &str, indent: &str) -> String {
    let lines: Vec<String> =
        text.trim_end().lines().map(|line| format!("{indent}{}", many_lines(line))).collect();
    lines.join("\n")
}

/// Escapes the characters that a terminal would obey, some of which JSON allows inside a string. The JSON
/// means the same afterwards.
pub(super) fn escape_json(json: &str) -> String {
    let mut shown = String::with_capacity(json.len());
    for character in json.chars() {
        if is_command(character) {
            let _ = write!(shown, "\\u{:04x}", u32::from(character));
        } else {
            shown.push(character);
        }
    }
    shown
}

/// One word for a POSIX shell, quoted only if it must be.
pub(crate) fn shell_word(word: &str) -> String {
    let is_plain = |character: char| character.is_ascii_alphanumeric() || "_-./:,@%+=".contains(character);
    if !word.is_empty() && word.chars().all(is_plain) {
        word.to_owned()
    } else {
        format!("'{}'", word.replace('\'', r"'\''"))
    }
}

/// A number with its noun, such as `1 edge` or `2 edges`.
pub(crate) fn count(number: impl TryInto<u64>, noun: &str) -> String {
    let number = number.try_into().unwrap_or(u64::MAX);
    format!("{} {noun}{}", indicatif::HumanCount(number), if number == 1 { "" } else { "s" })
}

pub(crate) fn size(bytes: u64) -> String {
    indicatif::HumanBytes(bytes).to_string()
}

/// A percentage with one decimal. It is rounded down, so that 100 % means all.
pub(crate) fn percent(rate: Option<f64>) -> String {
    or_dash(rate.map(|rate| format!("{:.1}%", (rate * 10.0).floor() / 10.0)))
}

pub(crate) fn or_dash(value: Option<impl Display>) -> String {
    value.map_or_else(|| "-".to_owned(), |value| value.to_string())
}

pub(crate) fn timestamp(time: Timestamp) -> String {
    humantime::format_rfc3339_seconds(time.0).to_string()
}

/// The words whose condition holds, or a dash.
pub(crate) fn notes<const N: usize>(notes: [(bool, &str); N]) -> String {
    let words: Vec<&str> = notes.into_iter().filter_map(|(holds, word)| holds.then_some(word)).collect();
    if words.is_empty() { "-".to_owned() } else { words.join(", ") }
}

/// How long ago the time was, in the largest unit of which at least two have passed.
pub(crate) fn ago(time: Timestamp) -> String {
    const MINUTE: u64 = 60;
    const HOUR: u64 = 60 * MINUTE;
    const DAY: u64 = 24 * HOUR;
    match time.0.elapsed().unwrap_or_default().as_secs() {
        seconds if seconds < 2 * MINUTE => format!("{seconds}s ago"),
        seconds if seconds < 2 * HOUR => format!("{}m ago", seconds / MINUTE),
        seconds if seconds < 2 * DAY => format!("{}h ago", seconds / HOUR),
        seconds => format!("{}d ago", seconds / DAY),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn escape_sequences_are_spelled_out_and_other_scripts_are_left_alone() {
        assert_eq!(one_line("\x1b[2J规则\r\n\u{9b}\u{202e}"), r"\u{1b}[2J规则\r\n\u{9b}\u{202e}");
        assert_eq!(indented("a\r\nb\x07\n", "  "), "  a\n  b\\u{7}");
    }

    #[test]
    fn nearly_all_is_never_shown_as_all() {
        assert_eq!(percent(Some(99.999)), "99.9%");
    }

    #[test]
    fn shell_words_are_quoted_when_needed() {
        assert_eq!(shell_word("/usr/bin/deltafan"), "/usr/bin/deltafan");
        assert_eq!(shell_word("it's $HOME"), r"'it'\''s $HOME'");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn escaped_json_means_the_same_and_holds_no_controls(characters in any::<Vec<char>>()) {
            let text: String = characters.into_iter().collect();
            let json = escape_json(&serde_json::to_string(&text).unwrap());
            prop_assert!(!json.contains(char::is_control));
            prop_assert_eq!(serde_json::from_str::<String>(&json).unwrap(), text);
        }
    }
}
