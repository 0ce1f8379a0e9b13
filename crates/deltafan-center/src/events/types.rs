//! The types of event, so that a misspelt one cannot silence a webhook.

use wildmatch::WildMatch;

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

/// What a type has before its dot.
pub(super) fn family_of(kind: &str) -> &str {
    kind.split_once('.').map_or(kind, |(family, _)| family)
}

/// The families that have a type which one of these patterns matches. Commas are between the patterns.
pub(crate) fn families_matching(patterns: &str) -> Vec<&'static str> {
    let patterns: Vec<_> = patterns.split(',').map(|it| WildMatch::new(it.trim())).collect();
    let matching = TYPES.iter().filter(|kind| patterns.iter().any(|pattern| pattern.matches(kind)));
    let mut families: Vec<_> = matching.map(|kind| family_of(kind)).collect();
    families.dedup();
    families
}

pub(crate) fn parse_type_pattern(text: &str) -> Result<String, String> {
    let pattern = WildMatch::new(text.trim());
    if TYPES.iter().any(|it| pattern.matches(it)) {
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
            Vec::from_iter(cells.flat_map(|cell| cell.split(", ")).map(|it| it.trim_matches('`')));
        listed.retain(|it| it.contains('.'));
        listed.sort_unstable();
        assert_eq!(listed, TYPES);
        assert!(parse_type_pattern(" rollout.*").is_ok());
        assert!(parse_type_pattern("rollout.rolledback").unwrap_err().contains("rollout.rolled_back"));
    }
}
