//! Which compression a request would like best (RFC 9110, 12.5.3).

use http::{HeaderMap, header};

use super::headers::items;
use crate::wire::Compression;

/// The compressions that `Accept-Encoding` allows, best first. Among equal weights, the one that shrinks most
/// comes first.
pub(super) fn accepted(headers: &HeaderMap) -> impl Iterator<Item = Compression> + use<> {
    let weight_of = |name: &str| {
        items(headers, header::ACCEPT_ENCODING).find_map(|item| {
            let (coding, weight) = item.split_once(';').unwrap_or((item, ""));
            let weight = weight.split_once('=').and_then(|(_, weight)| weight.trim().parse::<f32>().ok());
            coding.trim().eq_ignore_ascii_case(name).then_some(weight.unwrap_or(1.0))
        })
    };
    let any = weight_of("*");
    let mut weights = [
        (Compression::Zstd, weight_of("zstd").or(any).unwrap_or(0.0)),
        (Compression::Gzip, weight_of("gzip").or_else(|| weight_of("x-gzip")).or(any).unwrap_or(0.0)),
        // Unless the header gives it a weight, an uncompressed body is the last resort.
        (Compression::None, weight_of("identity").or(any).unwrap_or(f32::MIN_POSITIVE)),
    ];
    weights.sort_by(|(_, one), (_, other)| other.total_cmp(one));
    weights.into_iter().filter(|(_, weight)| *weight > 0.0).map(|(compression, _)| compression)
}
