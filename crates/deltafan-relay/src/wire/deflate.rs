//! WebSocket's `permessage-deflate` (RFC 7692). Neither end keeps a context between messages, so that an
//! update is compressed once for all edges, and an idle connection holds nothing.

use std::io::{self, Read, Write};

use flate2::{Compression, bufread::DeflateDecoder, write::DeflateEncoder};

/// The header with which the handshake accepts the extension.
pub(super) const ACCEPTANCE: &str = "sec-websocket-extensions: permessage-deflate; server_no_context_takeover; \
                                     client_no_context_takeover";
/// The bytes that every flush ends with. The RFC leaves them out of each message.
const FLUSH_ENDING: &[u8] = &[0, 0, 0xff, 0xff];
/// Added after a message, so that the decoder sees a deflate stream that ends.
const EMPTY_LAST_BLOCK: &[u8] = &[1, 0, 0, 0xff, 0xff];

/// The parameters to add to [`ACCEPTANCE`], if this offer of an extension can be taken.
pub(crate) fn accept(offer: &str) -> Option<&'static str> {
    let mut parameters = offer.split(';').map(str::trim);
    parameters.next().filter(|name| name.eq_ignore_ascii_case("permessage-deflate"))?;
    let mut added = "";
    for parameter in parameters {
        let (name, value) = parameter.split_once('=').unwrap_or((parameter, ""));
        match (name.trim(), value.trim().trim_matches('"')) {
            ("server_no_context_takeover" | "client_no_context_takeover", "")
            | ("client_max_window_bits", _) => {}
            // All edges share the same bytes, which are compressed with the largest window.
            ("server_max_window_bits", "15") => added = "; server_max_window_bits=15",
            _ => return None,
        }
    }
    Some(added)
}

pub(super) fn compress(message: &[u8]) -> io::Result<Vec<u8>> {
    let mut encoder = DeflateEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(message)?;
    encoder.flush()?;
    let mut compressed = std::mem::take(encoder.get_mut());
    compressed.truncate(compressed.len() - FLUSH_ENDING.len());
    Ok(compressed)
}

/// Stops one byte past `max_bytes`, so that the caller can tell that a message is too large.
pub(super) fn expand(payload: &[u8], max_bytes: usize) -> io::Result<Vec<u8>> {
    let decoder = DeflateDecoder::new(payload.chain(FLUSH_ENDING).chain(EMPTY_LAST_BLOCK));
    let mut message = Vec::new();
    decoder.take(max_bytes as u64 + 1).read_to_end(&mut message)?;
    Ok(message)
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
        for (offer, added) in offers {
            assert_eq!(accept(offer), added, "{offer}");
        }
    }

    #[test]
    fn a_message_comes_back_whole_or_stops_just_past_the_limit() {
        let compressed = compress(&[7; 100_000]).unwrap();
        assert_eq!(expand(&compressed, 100_000).unwrap(), [7; 100_000]);
        assert_eq!(expand(&compressed, 50).unwrap().len(), 51);
    }
}
