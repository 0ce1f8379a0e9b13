//! What a viewer does not get: anything against which to test a guess at a value.
//!
//! That is every digest, and every size in bytes. On a secret channel it is also all that edges say, since they may quote a value.

use std::collections::BTreeMap;

use deltafan_api::{Reason, Refusal};
use deltafan_core::ChannelName;

use super::caller::{Admin, AnyRole, Publisher, Viewer};
use crate::active::Active;
use crate::machine::has_private_key;

const HIDDEN: &str = "(hidden: the channel is secret)";
const HIDDEN_KEY: &str = "(hidden: it quotes a private key)";
/// A run of this many hex digits may be a digest or a hash, or enough of one to test a guess.
const HASH_DIGITS: usize = 16;

/// A reply that a call may give to a viewer. Each is implemented beside its handler.
#[diagnostic::on_unimplemented(
    message = "a call that admits viewers must say what they may see of `{Self}`",
    note = "implement `ForViewers` for it, beside the handler"
)]
pub(super) trait ForViewers {
    /// Removes every digest and size, and returns every text that an edge wrote, to be censored.
    fn conceal(&mut self) -> Vec<Quote<'_>>;
}

/// Lets the calls of a role reply with a `Body`. Publishers may see anything. A role that includes viewers may
/// see only what is [`ForViewers`].
pub(super) trait MaySee<Body> {
    fn conceal(body: &mut Body) -> Vec<Quote<'_>>;
}

impl<Body> MaySee<Body> for Admin {
    fn conceal(_: &mut Body) -> Vec<Quote<'_>> {
        Vec::new()
    }
}

impl<Body> MaySee<Body> for Publisher {
    fn conceal(_: &mut Body) -> Vec<Quote<'_>> {
        Vec::new()
    }
}

impl<Body: ForViewers> MaySee<Body> for Viewer {
    fn conceal(body: &mut Body) -> Vec<Quote<'_>> {
        body.conceal()
    }
}

impl<Body: ForViewers> MaySee<Body> for AnyRole {
    fn conceal(body: &mut Body) -> Vec<Quote<'_>> {
        body.conceal()
    }
}

/// A text in a reply that an edge wrote.
pub(super) struct Quote<'a> {
    /// `None` stands for the channel in the call's path.
    channel: Option<&'a ChannelName>,
    text: &'a mut String,
}

impl<'a> Quote<'a> {
    /// A text about the channel in the call's path.
    pub(super) fn new(text: &'a mut String) -> Self {
        Self { channel: None, text }
    }

    /// A text about `channel`, for a call that spans channels.
    pub(super) fn about(channel: &'a ChannelName, text: &'a mut String) -> Self {
        Self { channel: Some(channel), text }
    }

    /// The reasons that edges gave for rejecting a version of the channel in the call's path.
    pub(super) fn of_reasons(reasons: &'a mut [Reason]) -> Vec<Self> {
        reasons.iter_mut().map(|group| Self::new(&mut group.reason)).collect()
    }
}

/// Replaces each quote with what a viewer may see of it.
pub(super) async fn censor(
    quotes: Vec<Quote<'_>>,
    channel_in_path: Option<&ChannelName>,
    center: &Active,
    token_id: &str,
) -> Result<(), Refusal> {
    let mut is_secret = BTreeMap::new();
    for Quote { channel, text } in quotes {
        let Some(channel) = channel.or(channel_in_path) else {
            // Nothing shows that its channel is not secret.
            *text = HIDDEN.to_owned();
            continue;
        };
        if !is_secret.contains_key(channel) {
            is_secret.insert(channel, center.is_secret(token_id, channel).await?);
        }
        *text = if is_secret[channel] {
            HIDDEN.to_owned()
        } else if has_private_key(text) {
            HIDDEN_KEY.to_owned()
        } else {
            without_hashes(text)
        };
    }
    Ok(())
}

/// An edge may name the digest that it expected, or the hash of a large value.
fn without_hashes(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    // Each piece is a run of hex digits, perhaps an empty one, and the character that ends it.
    for piece in text.split_inclusive(|character: char| !character.is_ascii_hexdigit()) {
        let ending = piece.trim_start_matches(|character: char| character.is_ascii_hexdigit());
        if piece.len() - ending.len() >= HASH_DIGITS {
            shown.push_str("(hash)");
            shown.push_str(ending);
        } else {
            shown.push_str(piece);
        }
    }
    shown
}
