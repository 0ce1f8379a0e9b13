//! Messages on a stream: four bytes of length, big-endian, then the encoding.
//!
//! QUIC also ends a stream cleanly when its writer gives up, so only the length shows that a message was cut short.

use std::io::{self, BufWriter, Write};
use std::time::Duration;

use bytes::Bytes;
use quinn::{RecvStream, SendStream};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::LinkError;
use crate::codec::{self, Decoded};
use crate::messages::{Down, Up};

/// Past this size a message is encoded and decoded off the I/O threads.
pub(super) const LARGE_BYTES: usize = 64 << 10;
const HEADER_BYTES: usize = 4;
const PIECE_BYTES: usize = 256 << 10;
/// The pieces that an encoder may be ahead of its stream.
const QUEUED_PIECES: usize = 2;
/// How much of a decoder's error is kept, since it may quote the peer's bytes.
const MAX_CAUSE_CHARS: usize = 512;
/// The link ends if a connected peer accepts no data for this long.
const STALL_TIMEOUT: Duration = Duration::from_secs(60);

/// What travels in one direction of a link.
pub trait Message: Serialize + DeserializeOwned + Send + 'static {
    /// The largest encoding that is sent or accepted.
    const MAX_BYTES: u32;

    /// Whether this message, if large, may arrive out of order with those around it.
    fn may_overtake(&self) -> bool;

    /// The heap memory that only this message holds, which counts against the send queue while it waits there.
    fn owned_bytes(&self) -> usize;
}

// In a recovery a relay sends a whole channel to the center, so both directions allow the most, which is 4 GiB.
impl Message for Up {
    const MAX_BYTES: u32 = u32::MAX;

    fn may_overtake(&self) -> bool {
        Up::may_overtake(self)
    }

    fn owned_bytes(&self) -> usize {
        Up::owned_bytes(self)
    }
}

impl Message for Down {
    const MAX_BYTES: u32 = u32::MAX;

    fn may_overtake(&self) -> bool {
        Down::may_overtake(self)
    }

    fn owned_bytes(&self) -> usize {
        Down::owned_bytes(self)
    }
}

/// The priority of a stream that has this much to send. Smaller messages go first: the stream that all small
/// messages share has priority 0, and this one falls by one each time that the size doubles.
pub(super) fn priority_of(size_bytes: usize) -> i32 {
    -1 - (size_bytes / LARGE_BYTES).checked_ilog2().unwrap_or(0).cast_signed()
}

/// Adds the frame of a small message to `batch`. For a large one it stops early, adds nothing, and returns false.
pub(super) fn append_if_small<M: Message>(message: &M, batch: &mut Vec<u8>) -> bool {
    let start = batch.len();
    batch.extend_from_slice(&[0; HEADER_BYTES]);
    let mut body = Counted { inner: &mut *batch, size_bytes: 0, limit_bytes: LARGE_BYTES };
    // An error means that the limit was reached. Any other cause shows when the message is encoded again as a large one.
    if codec::encode_into(&mut body, message).is_err() {
        batch.truncate(start);
        return false;
    }
    let header = (body.size_bytes as u32).to_be_bytes();
    batch[start..start + HEADER_BYTES].copy_from_slice(&header);
    true
}

/// Writes a large message while it is being encoded, so that a snapshot going to dozens of relays is not
/// copied dozens of times.
pub(super) async fn write_large<M: Message>(stream: &mut SendStream, message: M) -> Result<(), LinkError> {
    let (pieces_in, mut pieces) = mpsc::channel(QUEUED_PIECES);
    let encoder = spawn_blocking(move || encode_in_pieces(&message, Pieces(pieces_in)));
    while let Some(piece) = pieces.recv().await {
        write(stream, piece).await?;
    }
    encoder.await.map_err(LinkError::transport)?
}

pub(super) async fn write(stream: &mut SendStream, bytes: Bytes) -> Result<(), LinkError> {
    let mut rest = [bytes];
    while !rest[0].is_empty() {
        timeout(STALL_TIMEOUT, stream.write_chunks(&mut rest))
            .await
            .map_err(|_| LinkError::Stalled(STALL_TIMEOUT))??;
    }
    Ok(())
}

/// Reads one message, or `None` if the stream ends between two. It allocates as the bytes arrive, so a false
/// length cannot reserve memory. Not cancel-safe.
pub(super) async fn read<M: Message>(
    stream: &mut RecvStream,
    limit_bytes: u32,
) -> Result<Option<Decoded<M>>, LinkError> {
    let header = read_up_to(stream, HEADER_BYTES).await?;
    if header.is_empty() {
        return Ok(None);
    }
    let cut_short = || LinkError::Malformed("its stream ended in the middle".to_owned());
    let size_bytes = u32::from_be_bytes(header.try_into().map_err(|_| cut_short())?) as usize;
    if size_bytes > limit_bytes as usize {
        return Err(LinkError::TooLarge { size_bytes, limit_bytes: limit_bytes as usize });
    }
    let body = read_up_to(stream, size_bytes).await?;
    if body.len() < size_bytes {
        return Err(cut_short());
    }
    let decode = move || codec::decode_or_skip(&body).map(Some).map_err(malformed);
    if size_bytes > LARGE_BYTES {
        spawn_blocking(decode).await.map_err(LinkError::transport)?
    } else {
        decode()
    }
}

async fn read_up_to(stream: &mut RecvStream, size_bytes: usize) -> Result<Vec<u8>, LinkError> {
    let mut bytes = Vec::with_capacity(size_bytes.min(LARGE_BYTES));
    while bytes.len() < size_bytes {
        let Some(piece) = stream.read_chunk(size_bytes - bytes.len(), true).await? else { break };
        bytes.extend_from_slice(&piece.bytes);
    }
    Ok(bytes)
}

/// Encodes the message twice: first to learn the length that its frame begins with, and then into `pieces`.
fn encode_in_pieces<M: Message>(message: &M, pieces: Pieces) -> Result<(), LinkError> {
    let mut dry_run = Counted { inner: io::sink(), size_bytes: 0, limit_bytes: usize::MAX };
    codec::encode_into(&mut dry_run, message).map_err(LinkError::transport)?;
    let size_bytes = dry_run.size_bytes;
    let limit_bytes = M::MAX_BYTES as usize;
    if size_bytes > limit_bytes {
        return Err(LinkError::TooLarge { size_bytes, limit_bytes });
    }
    let mut out = BufWriter::with_capacity(PIECE_BYTES, pieces);
    out.write_all(&(size_bytes as u32).to_be_bytes()).map_err(LinkError::transport)?;
    codec::encode_into(&mut out, message).map_err(LinkError::transport)?;
    out.flush().map_err(LinkError::transport)
}

fn malformed(codec::Malformed(cause): codec::Malformed) -> LinkError {
    LinkError::Malformed(cause.to_string().escape_debug().take(MAX_CAUSE_CHARS).collect())
}

/// A writer that counts its bytes, and fails rather than go over the limit.
struct Counted<W> {
    inner: W,
    size_bytes: usize,
    limit_bytes: usize,
}

impl<W: Write> Write for Counted<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if bytes.len() > self.limit_bytes - self.size_bytes {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.inner.write_all(bytes)?;
        self.size_bytes += bytes.len();
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}

/// Hands bytes from a blocking encoder to the task that owns the stream.
struct Pieces(mpsc::Sender<Bytes>);

impl Write for Pieces {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let piece = &bytes[..bytes.len().min(PIECE_BYTES)];
        self.0.blocking_send(Bytes::copy_from_slice(piece)).map_err(|_| io::ErrorKind::BrokenPipe)?;
        Ok(piece.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
