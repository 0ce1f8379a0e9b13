//! The types of event. They are listed so that a misspelt `--webhook-events` is refused, and silences no webhook.

use wildmatch::WildMatch;

/// The list is sorted.
const TYPES: &[&str] = &[
    "audit.drifted",
    "audit.started",
    "backup.taken",
    "center.activated",
    "channel.configured",
    "channel.deleted",
    "channel.diverged",
    "channel.recovered",
    "edges.enrolled",
    "edges.forgotten",
    "edges.labelled",
    "edges.readmitted",
    "edges.retried",
    "edges.unresponsive",
    "history.erased",
    "keys.retired",
    "keys.rotated",
    "message.cancelled",
    "message.sent",
    "relay.forgotten",
    "relay.joined",
    "relay.lost",
    "rollout.done",
    "rollout.paused",
    "rollout.promoted",
    "rollout.rolled_back",
    "rollout.started",
    "rollout.wave_passed",
    "secret.read",
    "token.created",
    "token.revoked",
    "version.published",
    "version.restored",
    "webhook.gone",
    "webhook.refused",
];

/// The word that a type has before its dot.
pub(super) fn family_of(kind: &str) -> &str {
    kind.split_once('.').map_or(kind, |(family, _)| family)
}

/// The types that a reader asks for.
pub(crate) struct TypeFilter(Vec<WildMatch>);

impl TypeFilter {
    /// Takes patterns with commas between them, such as `rollout.*,relay.lost`.
    pub(crate) fn new(patterns: &str) -> Self {
        Self(patterns.split(',').map(|pattern| WildMatch::new(pattern.trim())).collect())
    }

    pub(super) fn matches(&self, kind: &str) -> bool {
        self.0.iter().any(|pattern| pattern.matches(kind))
    }

    /// The families that have a matching type.
    pub(crate) fn families(&self) -> Vec<&'static str> {
        let matching = TYPES.iter().filter(|kind| self.matches(kind));
        let mut families: Vec<_> = matching.map(|kind| family_of(kind)).collect();
        families.dedup();
        families
    }
}

/// Refuses a pattern that matches no type.
pub(crate) fn parse_type_pattern(text: &str) -> Result<String, String> {
    let pattern = WildMatch::new(text.trim());
    if TYPES.iter().any(|kind| pattern.matches(kind)) {
        return Ok(text.to_owned());
    }
    Err(format!("it matches no type of event; these are {}", TYPES.join(", ")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_must_match_a_type_of_the_manual() {
        let (_, table) = include_str!("../../../../docs/reference/events.md").split_once("## Types").unwrap();
        let cells = table.lines().filter_map(|row| row.strip_prefix("| `")?.split(" |").next());
        let mut listed =
            Vec::from_iter(cells.flat_map(|cell| cell.split(", ")).map(|name| name.trim_matches('`')));
        listed.retain(|name| name.contains('.'));
        listed.sort_unstable();
        assert_eq!(listed, TYPES);
        assert!(parse_type_pattern(" rollout.*").is_ok());
        assert!(parse_type_pattern("rollout.rolledback").unwrap_err().contains("rollout.rolled_back"));
    }
}
