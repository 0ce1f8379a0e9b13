//! Which tokens make sense, and their defaults.

use std::time::{Duration, SystemTime};

use deltafan_api::{ErrorCode, Refusal, TokenRequest, Ttl};
use deltafan_core::limits::MAX_LABELS;
use deltafan_core::{ChannelPattern, Labels, Presence, Role, UpdateKey};
use deltafan_server::token::{Claims, MAX_TOKEN_BYTES, Signer};

pub(super) const DEFAULT_TTL: Duration = Duration::from_secs(365 * 24 * 60 * 60);
const DEFAULT_MAX_USES: u32 = 100_000;
const MAX_NAME_BYTES: usize = 100;
const MAX_COMPARED_PATTERNS: usize = 1024;
const ID_BYTES: usize = 8;
const EDGE_PLACEHOLDER: &str = "{edge}";
/// As the value of a label in an enrolment token, this lets the edge choose the value.
pub(super) const CHOSEN_BY_THE_EDGE: &str = "*";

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

impl From<Unfit> for Refusal {
    fn from(unfit: Unfit) -> Self {
        Self::new(ErrorCode::BadRequest, unfit.to_string())
    }
}

/// Refuses claims that have grown past what a token may hold.
pub(super) fn check_size(claims: &Claims, signer: &Signer) -> Result<(), Refusal> {
    if claims.labels.len() > MAX_LABELS {
        return Err(Unfit::TooManyLabels.into());
    }
    if signer.sign(claims).len() > MAX_TOKEN_BYTES {
        return Err(Unfit::TooLong.into());
    }
    Ok(())
}

/// The claims that `request` asks for, under a new id.
pub(super) fn claims_for(request: TokenRequest, key: UpdateKey, now: SystemTime) -> Result<Claims, Unfit> {
    let TokenRequest { role, name, edge, mut channels, labels, presence, max_uses, ttl } = request;
    let enrols = role == Role::Enroll;
    let is_for_edges = enrols || role == Role::Edge;
    if enrols && edge.is_some() {
        return Err(Unfit::BoundEnrolment);
    }
    if max_uses.is_some_and(|uses| uses == 0 || !enrols) {
        return Err(Unfit::BadUses);
    }
    if !is_for_edges && (edge.is_some() || !labels.is_empty() || presence != Presence::Steady) {
        return Err(Unfit::NotAnEdge(role));
    }
    if role == Role::Admin && channels.iter().any(|pattern| pattern.as_str() != "*") {
        return Err(Unfit::Unscoped(role));
    }
    if channels.is_empty() {
        if is_for_edges {
            return Err(Unfit::NoChannels);
        }
        channels.extend("*".parse::<ChannelPattern>());
    }
    if enrols {
        check_chosen_names(&channels, &labels)?;
    } else if edge.is_none() {
        // A token that is bound to an edge is not checked, because it may get its labels later.
        check_placeholders(&channels, &labels)?;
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
    let default_ttl = if role == Role::Relay { Ttl::Never } else { Ttl::After(DEFAULT_TTL) };
    let expires_at = match ttl.unwrap_or(default_ttl) {
        Ttl::Never => None,
        Ttl::After(ttl) => Some(blank.issued_at + ttl.as_secs()),
    };
    let max_uses = enrols.then(|| max_uses.unwrap_or(DEFAULT_MAX_USES).into());
    Ok(Claims { name, edge, channels, labels, presence, max_uses, expires_at, ..blank })
}

/// Refuses a pattern that a token without an edge id could never match, for lack of that id or of a label.
fn check_placeholders(patterns: &[ChannelPattern], labels: &Labels) -> Result<(), Unfit> {
    for pattern in patterns {
        if pattern.needs_edge() {
            return Err(Unfit::NoEdge(pattern.clone()));
        }
        if let Some(name) = pattern.label_names().find(|name| labels.get(name).is_none()) {
            return Err(Unfit::NoLabel(pattern.clone(), name.to_owned()));
        }
    }
    Ok(())
}

/// Whoever holds an enrolment token chooses the id, and each label whose value is `*`. No choice may reach the
/// channels of others.
fn check_chosen_names(patterns: &[ChannelPattern], labels: &Labels) -> Result<(), Unfit> {
    for pattern in patterns {
        let text = pattern.as_str();
        let first_label = pattern.label_names().next().filter(|_| text.starts_with("{label."));
        let begins_with_chosen_label =
            first_label.is_some_and(|name| labels.get(name) == Some(CHOSEN_BY_THE_EDGE));
        if text.starts_with(EDGE_PLACEHOLDER) || begins_with_chosen_label {
            return Err(Unfit::ChosenPrefix(pattern.clone()));
        }
        if pattern.needs_edge() && text.contains('*') {
            return Err(Unfit::ChosenIdWithWildcard(pattern.clone()));
        }
    }
    // Comparing each pair is quadratic, and a longer list makes the token too long anyway.
    let with_id: Vec<_> =
        patterns.iter().filter(|pattern| pattern.needs_edge()).take(MAX_COMPARED_PATTERNS).collect();
    for (index, pattern) in with_id.iter().enumerate() {
        if let Some(other) = with_id[index + 1..].iter().find(|other| can_name_one_channel(pattern, other)) {
            return Err(Unfit::ChosenIdOverlaps((*pattern).clone(), (*other).clone()));
        }
    }
    Ok(())
}

/// Whether two edges could get the same channel from the two patterns. For example, `dev.{edge}` for the edge `a.cmd` is
/// the same as `dev.{edge}.cmd` for the edge `a`.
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
