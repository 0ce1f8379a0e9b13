//! Which tokens make sense, and their defaults.

use std::time::{Duration, SystemTime};

use deltafan_api::{TokenRequest, Ttl};
use deltafan_core::limits::MAX_LABELS;
use deltafan_core::{ChannelPattern, Labels, Presence, Role, UpdateKey};
use deltafan_server::token::Claims;

pub(super) const DEFAULT_TTL: Duration = Duration::from_secs(365 * 24 * 60 * 60);
const DEFAULT_MAX_USES: u32 = 100_000;
const MAX_NAME_BYTES: usize = 100;
const MAX_COMPARED_PATTERNS: usize = 1024;
const ID_BYTES: usize = 8;
const EDGE_PLACEHOLDER: &str = "{edge}";

/// A request for a token that would not do what it seems to.
#[derive(Debug, PartialEq, thiserror::Error)]
pub(super) enum Unfit {
    #[error("an edge or enrolment token needs channels (--channel): give a name or a pattern, or * for all")]
    NoChannels,
    #[error("a token with the role {0} covers every channel, so it takes none (--channel)")]
    Unscoped(Role),
    #[error(
        "only an edge token takes an edge id (--edge), labels (--label) or a presence (--presence), not one with the role {0}"
    )]
    NotAnEdge(Role),
    #[error("the pattern {0} matches nothing without an edge id (--edge)")]
    NoEdge(ChannelPattern),
    #[error("the pattern {0} matches nothing without the label {1} (--label)")]
    NoLabel(ChannelPattern, String),
    #[error("an enrolment token is for many edges, so it takes no edge id (--edge)")]
    BoundEnrolment,
    #[error(
        "a device that enrols chooses how {0} begins, and so could name others' channels; begin it with a fixed prefix, \
         as in device.{{edge}}"
    )]
    ChosenPrefix(ChannelPattern),
    #[error(
        "a device that enrols chooses its id, so the * in {0} could cover others' channels; name each channel"
    )]
    ChosenIdWithWildcard(ChannelPattern),
    #[error(
        "a device that enrols chooses its id, so its {0} could be another's {1}; give each a prefix of its own"
    )]
    ChosenIdOverlaps(ChannelPattern, ChannelPattern),
    #[error("only an enrolment token takes a number of uses (--max-uses), and that is at least 1")]
    BadUses,
    #[error("an edge may have at most {MAX_LABELS} labels")]
    TooManyLabels,
    #[error("a token's name is from 1 to {MAX_NAME_BYTES} bytes, without control characters")]
    BadName,
    #[error("its channels and labels make the token too long for a header; use patterns with *")]
    TooLong,
}

/// The claims that `request` asks for, under a new id.
pub(super) fn claims_for(request: TokenRequest, key: UpdateKey, now: SystemTime) -> Result<Claims, Unfit> {
    let TokenRequest { role, name, edge, mut channels, labels, presence, max_uses, ttl } = request;
    let (enrols, is_for_edges) = (role == Role::Enroll, matches!(role, Role::Edge | Role::Enroll));
    if enrols && edge.is_some() {
        return Err(Unfit::BoundEnrolment);
    }
    if max_uses.is_some_and(|uses| uses == 0 || !enrols) {
        return Err(Unfit::BadUses);
    }
    if !is_for_edges && (edge.is_some() || !labels.is_empty() || presence != Presence::Steady) {
        return Err(Unfit::NotAnEdge(role));
    }
    match (role, channels.is_empty()) {
        (Role::Edge | Role::Enroll, true) => return Err(Unfit::NoChannels),
        (Role::Admin, false) if channels.iter().any(|pattern| pattern.as_str() != "*") => {
            return Err(Unfit::Unscoped(role));
        }
        (_, true) => channels.extend("*".parse::<ChannelPattern>()),
        (_, false) => {}
    }
    // A bound token may get its labels later.
    for pattern in channels.iter().filter(|_| edge.is_none() && !enrols) {
        if pattern.needs_edge() {
            return Err(Unfit::NoEdge(pattern.clone()));
        }
        if let Some(name) = pattern.label_names().find(|name| labels.get(name).is_none()) {
            return Err(Unfit::NoLabel(pattern.clone(), name.to_owned()));
        }
    }
    if enrols {
        check_chosen_names(&channels, &labels)?;
    }
    if labels.len() > MAX_LABELS {
        return Err(Unfit::TooManyLabels);
    }
    if let Some(name) = &name
        && (name.is_empty() || name.len() > MAX_NAME_BYTES || name.contains(char::is_control))
    {
        return Err(Unfit::BadName);
    }
    let blank = Claims::new(new_id(), role, key, now);
    let expires_at =
        match ttl.unwrap_or(if role == Role::Relay { Ttl::Never } else { Ttl::After(DEFAULT_TTL) }) {
            Ttl::Never => None,
            Ttl::After(ttl) => Some(blank.issued_at + ttl.as_secs()),
        };
    let max_uses = enrols.then(|| max_uses.unwrap_or(DEFAULT_MAX_USES).into());
    Ok(Claims { name, edge, channels, labels, presence, max_uses, expires_at, ..blank })
}

/// Whoever holds an enrolment token chooses the id, and each label whose value is `*`. No choice may reach the
/// channels of others.
fn check_chosen_names(patterns: &[ChannelPattern], labels: &Labels) -> Result<(), Unfit> {
    for pattern in patterns {
        let text = pattern.as_str();
        let first_label = pattern.label_names().next().filter(|_| text.starts_with("{label."));
        let begins_with_chosen_label = first_label.is_some_and(|name| labels.get(name) == Some("*"));
        if text.starts_with(EDGE_PLACEHOLDER) || begins_with_chosen_label {
            return Err(Unfit::ChosenPrefix(pattern.clone()));
        }
        if pattern.needs_edge() && text.contains('*') {
            return Err(Unfit::ChosenIdWithWildcard(pattern.clone()));
        }
    }
    // Comparing each pair is quadratic, and a longer list makes the token too long anyway.
    let with_id: Vec<_> = patterns.iter().filter(|it| it.needs_edge()).take(MAX_COMPARED_PATTERNS).collect();
    for (index, pattern) in with_id.iter().enumerate() {
        if let Some(other) = with_id[index + 1..].iter().find(|other| can_name_one_channel(pattern, other)) {
            return Err(Unfit::ChosenIdOverlaps((*pattern).clone(), (*other).clone()));
        }
    }
    Ok(())
}

/// Whether two ids can make one name of the two patterns, as `a.cmd` and `a` do of `dev.{edge}` and `dev.{edge}.cmd`.
fn can_name_one_channel(first: &ChannelPattern, second: &ChannelPattern) -> bool {
    let Some((first_start, first_end)) = first.as_str().split_once(EDGE_PLACEHOLDER) else { return false };
    let Some((second_start, second_end)) = second.as_str().split_once(EDGE_PLACEHOLDER) else { return false };
    let starts_agree = first_start.starts_with(second_start) || second_start.starts_with(first_start);
    let ends_agree = first_end.ends_with(second_end) || second_end.ends_with(first_end);
    first != second && starts_agree && ends_agree
}

pub(super) fn new_id() -> String {
    let mut id = [0; ID_BYTES];
    aws_lc_rs::rand::fill(&mut id).expect("the system has a source of randomness");
    hex::encode(id)
}
