//! Grouping the reasons that say the same thing, although each edge's program adds its own time and process
//! id.

use std::cmp::Ordering;
use std::hash::{Hash, Hasher};

/// What logs put around a time, such as brackets and a zone.
const AROUND_TIMES: [char; 6] = ['[', ']', '(', ')', ',', 'Z'];

/// A reason, which equals any other that differs only in times and process ids.
#[derive(Debug)]
pub(crate) struct ReasonKey<'a> {
    pub(crate) text: &'a str,
    words: Vec<&'a str>,
}

impl<'a> ReasonKey<'a> {
    pub(crate) fn of(text: &'a str) -> Self {
        Self {
            text,
            words: text.split_whitespace().map(lasting_part).filter(|word| !word.is_empty()).collect(),
        }
    }
}

/// The word without any time or process id. Other numbers stay, because a line number or a status code tells
/// one fault from another.
fn lasting_part(word: &str) -> &str {
    let is_number = |text: &str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit());
    let (name, value) = word.split_once('=').unwrap_or(("", word));
    let value = value.trim_matches(|it| AROUND_TIMES.contains(&it) || it == '"' || it == ':');
    // The start of the value with every digit as 0, to compare with the usual forms of dates and times.
    let shape: String = value.chars().take(10).map(|it| if it.is_ascii_digit() { '0' } else { it }).collect();
    let is_time = ["0000-00-00", "0000/00/00", "00:00:00"].iter().any(|start| shape.starts_with(start))
        && value.chars().all(|it| it.is_ascii_digit() || "-/:.,+T".contains(it));
    // nginx writes its process and thread as `81#81`.
    let is_process =
        value.split_once('#').is_some_and(|(process, thread)| is_number(process) && is_number(thread));
    if is_time || is_process || (name.eq_ignore_ascii_case("pid") && is_number(value)) {
        return name;
    }
    // syslog writes a program's name as `dnsmasq[12]:`.
    let tagged = word.strip_suffix("]:").and_then(|word| word.split_once('['));
    tagged.filter(|(_, process)| is_number(process)).map_or(word, |(program, _)| program)
}

impl PartialEq for ReasonKey<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.words == other.words
    }
}

impl Eq for ReasonKey<'_> {}

impl Hash for ReasonKey<'_> {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.words.hash(hasher);
    }
}

impl PartialOrd for ReasonKey<'_> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for ReasonKey<'_> {
    fn cmp(&self, other: &Self) -> Ordering {
        self.words.cmp(&other.words)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_and_process_ids_make_no_difference_and_other_numbers_do() {
        for (one, other, are_alike) in [
            (
                "2026/01/02 10:00:01 [emerg] 81#81: bad in a:3",
                "2026/01/03 11:59:59 [emerg] 907#907: bad in a:3",
                true,
            ),
            ("[2026-01-02T10:00:01.5Z] bad", "[2026-01-02T10:00:02.25Z] bad", true),
            (
                "time=\"2026-01-02T10:00:01+01:00\" pid=7 bad",
                "time=\"2026-01-02T10:00:09+02:00\" pid=88 bad",
                true,
            ),
            ("dnsmasq[12]: bad", "dnsmasq[3456]: bad", true),
            ("81#81: bad in a:3", "81#81: bad in a:4", false),
            ("exit status: 1", "exit status: 2", false),
            ("cannot bind 10.0.0.1:80", "cannot bind 10.0.0.2:80", false),
            ("cannot open 2026-01-02.conf", "cannot open 2026-01-03.conf", false),
            ("rules[1] is bad", "rules[2] is bad", false),
        ] {
            assert_eq!(ReasonKey::of(one) == ReasonKey::of(other), are_alike, "{one}");
        }
    }
}
