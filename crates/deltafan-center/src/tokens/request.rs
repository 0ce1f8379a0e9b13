//! Which tokens make sense, and their defaults.

use std::time::{Duration, SystemTime};

use deltafan_api::{TokenRequest, Ttl};
use deltafan_core::limits::MAX_LABELS;
use deltafan_core::{ChannelPattern, Presence, Role, UpdateKey};
use deltafan_server::token::Claims;

const DEFAULT_TTL: Duration = Duration::from_secs(365 * 24 * 60 * 60);
const MAX_NAME_BYTES: usize = 100;
const ID_BYTES: usize = 8;

/// A request for a token that would not do what it seems to.
#[derive(Debug, PartialEq, thiserror::Error)]
pub(super) enum Unfit {
    #[error("an edge token needs channels (--channel): give a name or a pattern, or * for all")]
    NoChannels,
    #[error("a token with the role {0} covers every channel, so it takes none (--channel)")]
    Unscoped(Role),
    #[error(
        "only an edge token takes an edge id (--edge), labels (--label) or a presence (--presence), not one with the role {0}"
    )]
    NotAnEdge(Role),
    #[error("the pattern {0} matches nothing without an edge id (--edge)")]
    NoEdge(ChannelPattern),
    #[error("an edge may have at most {MAX_LABELS} labels")]
    TooManyLabels,
    #[error("a token's name is from 1 to {MAX_NAME_BYTES} bytes, without control characters")]
    BadName,
    #[error("its channels and labels make the token too long for a header; use patterns with *")]
    TooLong,
}

/// The claims that `request` asks for, under a new id.
pub(super) fn claims_for(request: TokenRequest, key: UpdateKey, now: SystemTime) -> Result<Claims, Unfit> {
    let TokenRequest { role, name, edge, mut channels, labels, presence, ttl } = request;
    if role != Role::Edge && (edge.is_some() || !labels.is_empty() || presence != Presence::Steady) {
        return Err(Unfit::NotAnEdge(role));
    }
    match (role, channels.is_empty()) {
        (Role::Edge, true) => return Err(Unfit::NoChannels),
        (Role::Admin | Role::Relay, false) if channels.iter().any(|pattern| pattern.as_str() != "*") => {
            return Err(Unfit::Unscoped(role));
        }
        (_, true) => channels.extend("*".parse::<ChannelPattern>()),
        (_, false) => {}
    }
    if let Some(pattern) = channels.iter().find(|pattern| edge.is_none() && pattern.needs_edge()) {
        return Err(Unfit::NoEdge(pattern.clone()));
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
    Ok(Claims { name, edge, channels, labels, presence, expires_at, ..blank })
}

fn new_id() -> String {
    let mut id = [0; ID_BYTES];
    aws_lc_rs::rand::fill(&mut id).expect("the system has a source of randomness");
    hex::encode(id)
}
