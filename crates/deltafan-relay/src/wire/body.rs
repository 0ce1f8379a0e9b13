//! An update as the body of a response, compressed a stretch at a time.

use std::io::{self, Write};

use flate2::write::DeflateEncoder;

/// A gzip header that gives no file name, no time and an unknown system (RFC 1952).
const GZIP_HEADER: [u8; 10] = [0x1f, 0x8b, 8, 0, 0, 0, 0, 0, 0, 0xff];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Compression {
    None,
    Gzip,
    Zstd,
}

/// The CRC and the length of the stretches so far, which gzip's trailer needs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Checksum {
    crc: u32,
    len: u64,
}

impl Compression {
    /// Its name in `Accept-Encoding` and `Content-Encoding`.
    pub(crate) fn name(self) -> Option<&'static str> {
        match self {
            Self::None => None,
            Self::Gzip => Some("gzip"),
            Self::Zstd => Some("zstd"),
        }
    }

    /// Compresses one stretch of a body. With gzip all stretches form one member, because many clients read
    /// only the first member. With zstd each stretch is a frame of its own.
    pub(super) fn apply(self, json: Vec<u8>, sum: &mut Checksum, is_last: bool) -> io::Result<Vec<u8>> {
        match self {
            Self::None => Ok(json),
            Self::Zstd => zstd::bulk::compress(&json, zstd::DEFAULT_COMPRESSION_LEVEL),
            Self::Gzip => {
                let start = if sum.len == 0 { GZIP_HEADER.to_vec() } else { Vec::new() };
                let mut crc = crc32fast::Hasher::new_with_initial(sum.crc);
                crc.update(&json);
                *sum = Checksum { crc: crc.finalize(), len: sum.len + json.len() as u64 };
                let mut encoder = DeflateEncoder::new(start, flate2::Compression::default());
                encoder.write_all(&json)?;
                if !is_last {
                    encoder.flush()?;
                    return Ok(std::mem::take(encoder.get_mut()));
                }
                let mut bytes = encoder.finish()?;
                let trailer = [sum.crc, sum.len as u32].map(u32::to_le_bytes);
                bytes.extend(trailer.as_flattened());
                Ok(bytes)
            }
        }
    }
}
