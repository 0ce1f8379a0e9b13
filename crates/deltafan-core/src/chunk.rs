//! Cutting a blob where its content says so. An edit then changes only the chunks that it touches.

use std::io;

use fastcdc::v2020::FastCDC;

use crate::{Value, ValueHash};

/// No chunk is larger. Changing where the cuts fall keeps stored blobs readable, but new blobs then share less with them.
pub const MAX_CHUNK_BYTES: usize = 1 << 20;

/// One stretch of a blob.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Chunk {
    pub sha256: ValueHash,
    pub len: u32,
}

/// Cuts the whole chunks off the start of `bytes`, which lie at `offset` in their blob.
/// Unless they reach the blob's end, less than [`MAX_CHUNK_BYTES`] are left over.
pub fn cut(bytes: &[u8], offset: u64, reaches_end: bool) -> Vec<Chunk> {
    let mut chunks = Vec::new();
    let mut rest = bytes;
    let least_bytes = if reaches_end { 1 } else { MAX_CHUNK_BYTES };
    while rest.len() >= least_bytes {
        // Small chunks make an edit cheap, and large ones keep the list of a huge blob short. So chunks grow after the
        // first 16 MiB, and again after 256 MiB.
        let average = match offset + (bytes.len() - rest.len()) as u64 {
            ..0x100_0000 => MAX_CHUNK_BYTES / 64,
            0x100_0000..0x1000_0000 => MAX_CHUNK_BYTES / 16,
            _ => MAX_CHUNK_BYTES / 4,
        };
        let len =
            FastCDC::new(rest, average / 4, average, average * 4).next().map_or(rest.len(), |it| it.length);
        chunks.push(Chunk { sha256: ValueHash::of(&rest[..len]), len: len as u32 });
        rest = &rest[len..];
    }
    chunks
}

/// Reads a value through, and gives its chunks.
pub fn chunks_of(value: &Value) -> io::Result<Vec<Chunk>> {
    let mut chunks = Vec::new();
    let mut offset = 0;
    while offset < value.len() {
        let end = value.len().min(offset + 4 * MAX_CHUNK_BYTES as u64);
        let more = cut(&value.read(offset..end)?, offset, end == value.len());
        offset += more.iter().map(|chunk| u64::from(chunk.len)).sum::<u64>();
        chunks.extend(more);
    }
    Ok(chunks)
}
