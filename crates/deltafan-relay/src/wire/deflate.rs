//! WebSocket's `permessage-deflate` (RFC 7692). Neither end keeps a context between messages, so that an
//! update is compressed once for all edges, and an idle connection holds nothing.

use std::io::{self, Read, Write};

use flate2::{Compression, bufread::DeflateDecoder, write::DeflateEncoder};

/// The handshake's header.
pub(super) const ACCEPTANCE: &str = "sec-websocket-extensions: permessage-deflate; server_no_context_takeover; \
                                     client_no_context_takeover";
/// What a flush ends with. It is left out of each message.
const FLUSH_ENDING: &[u8] = &[0, 0, 0xff, 0xff];
const EMPTY_LAST_BLOCK: &[u8] = &[1, 0, 0, 0xff, 0xff];

/// The parameters to add to [`ACCEPTANCE`], if this offer of an extension can be taken.
pub(crate) fn accept(offer: &str) -> Option<&'static str> {
    let mut parameters = offer.split(';').map(str::trim);
    parameters.next().filter(|name| name.eq_ignore_ascii_case("permessage-deflate"))?;
    parameters.try_fold("", |added, parameter| {
        let (name, value) = parameter.split_once('=').unwrap_or((parameter, ""));
        match (name.trim(), value.trim().trim_matches('"')) {
            ("server_no_context_takeover" | "client_no_context_takeover", "")
            | ("client_max_window_bits", _) => Some(added),
            // All edges share the same bytes, which take the largest window.
            ("server_max_window_bits", "15") => Some("; server_max_window_bits=15"),
            _ => None,
        }
    })
}

pub(super) fn compress(message: &[u8]) -> io::Result<Vec<u8>> {
    let mut encoder = DeflateEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(message)?;
    encoder.flush()?;
    let mut compressed = std::mem::take(encoder.get_mut());
    compressed.truncate(compressed.len() - FLUSH_ENDING.len());
    Ok(compressed)
}

/// Gives at most `max_bytes` and one more.
pub(super) fn expand(payload: &[u8], max_bytes: usize) -> io::Result<Vec<u8>> {
    let (decoder, mut message) =
        (DeflateDecoder::new(payload.chain(FLUSH_ENDING).chain(EMPTY_LAST_BLOCK)), Vec::new());
    decoder.take(max_bytes as u64 + 1).read_to_end(&mut message).map(|_| message)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_offer_is_taken_unless_it_needs_a_smaller_window_or_is_unknown() {
        let offers = [
            ("permessage-deflate", Some("")),
            ("permessage-deflate; client_max_window_bits", Some("")),
            ("Permessage-Deflate;server_no_context_takeover; client_max_window_bits=\"10\"", Some("")),
            ("permessage-deflate; server_max_window_bits=15", Some("; server_max_window_bits=15")),
            ("permessage-deflate; server_max_window_bits=10", None),
            ("permessage-deflate; later", None),
            ("x-webkit-deflate-frame", None),
        ];
        offers.into_iter().for_each(|(offer, added)| assert_eq!(accept(offer), added, "{offer}"));
    }

    #[test]
    fn a_message_comes_back_whole_or_stops_just_past_the_limit() {
        let compressed = compress(&[7; 100_000]).unwrap();
        assert_eq!(expand(&compressed, 100_000).unwrap(), [7; 100_000]);
        assert_eq!(expand(&compressed, 50).unwrap().len(), 51);
    }
}
