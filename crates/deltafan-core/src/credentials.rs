//! Keeping credentials out of messages that repeat what a user gave.

/// A token has more characters than this.
const SHORTEST_TOKEN: usize = 64;

/// `text`, unless it may be a token, or an address with a credential in it.
///
/// It hides all or nothing, since the text is usually one that did not parse.
pub fn quotable(text: &str) -> &str {
    let address = text.split_once("://").map(|(_, rest)| rest);
    // A list of addresses is split at commas. If a password has one, the first piece ends in `user:password`, which
    // looks like a host with a bad port.
    let has_bad_port = |address: &str| {
        let host = address.split('/').next().unwrap_or_default().rsplit(']').next().unwrap_or_default();
        host.split_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_err())
    };
    let is_risky = (text.contains('@') && text.contains(':'))
        || address.is_some_and(|address| address.contains(['?', '#']) || has_bad_port(address))
        || text.contains("password=")
        || (text.trim_start().starts_with("eyJ") && text.len() > SHORTEST_TOKEN);
    if is_risky { "(hidden, since it may hold a credential)" } else { text }
}
