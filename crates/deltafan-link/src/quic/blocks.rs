//! Asking the peer for blocks of blobs, and serving its requests.
//!
//! Each request has a stream of its own. The reply is the block's length in four big-endian bytes, and then the
//! block. A length of 0 says that the peer has no such block. A stream that ends without a reply says that the peer
//! cannot serve it now.

use std::io;
use std::time::Duration;

use bytes::Bytes;
use deltafan_blobs::{Ending, Reply};
use deltafan_core::pack::block::MAX_BLOCK_BYTES;
use quinn::{Connection, RecvStream, SendStream};
use tokio::time::timeout;

use super::{LinkError, frame};
use crate::codec;
use crate::messages::BlockRequest;

const MAX_REQUEST_BYTES: usize = 4096;
/// How long to wait for a peer that is alive and does not reply. The link's own timeout finds one that is dead.
const REPLY_TIMEOUT: Duration = Duration::from_secs(120);

/// The part of a link that carries blocks, in both directions.
#[derive(Clone, Debug)]
pub struct BlockLink(pub(super) Connection);

impl BlockLink {
    /// Asks for a block. The reply has as much of it as arrived, and says how the stream ended.
    pub async fn ask(&self, request: &BlockRequest) -> Reply {
        let mut bytes = Vec::new();
        let ending = self.receive(request, &mut bytes).await.unwrap_or_else(|error| {
            if self.0.close_reason().is_some() {
                Ending::Lost(error.to_string())
            } else {
                Ending::Broken(error.to_string())
            }
        });
        Reply { bytes: bytes.into(), ending }
    }

    /// Replies to the peer's requests with what `find` gives, until the link ends. QUIC bounds how many are open.
    pub async fn serve<Finding>(self, find: impl Fn(BlockRequest) -> Finding + Clone + Send + 'static)
    where
        Finding: Future<Output = io::Result<Option<Bytes>>> + Send,
    {
        while let Ok((mut send, mut receive)) = self.0.accept_bi().await {
            let find = find.clone();
            tokio::spawn(async move {
                let request =
                    timeout(REPLY_TIMEOUT, receive.read_to_end(MAX_REQUEST_BYTES)).await.ok()?.ok()?;
                let finding = find(codec::decode(&request).ok()?);
                let block = tokio::select! {
                    block = finding => block.inspect_err(|error| tracing::warn!(%error, "cannot make a block")).ok()?,
                    _ = send.stopped() => return None,
                };
                reply(&mut send, block.unwrap_or_default()).await.ok()
            });
        }
    }

    async fn receive(&self, request: &BlockRequest, bytes: &mut Vec<u8>) -> Result<Ending, LinkError> {
        let (mut send, mut receive) = self.0.open_bi().await?;
        frame::write(&mut send, codec::encode(request).into()).await?;
        drop(send);
        let mut header = Vec::new();
        read_until(&mut receive, &mut header, size_of::<u32>()).await?;
        let header = header.try_into().expect("exactly the bytes of a length were read");
        match u32::from_be_bytes(header) as usize {
            0 => Ok(Ending::Gone),
            size_bytes @ ..=MAX_BLOCK_BYTES => {
                bytes.reserve_exact(size_bytes);
                read_until(&mut receive, bytes, size_bytes).await.map(|()| Ending::Whole)
            }
            size_bytes => Err(LinkError::TooLarge { size_bytes, limit_bytes: MAX_BLOCK_BYTES }),
        }
    }
}

/// Reads until `bytes` has `len` of them. What has arrived stays there if the stream fails.
async fn read_until(stream: &mut RecvStream, bytes: &mut Vec<u8>, len: usize) -> Result<(), LinkError> {
    while bytes.len() < len {
        let chunk = timeout(REPLY_TIMEOUT, stream.read_chunk(len - bytes.len(), true)).await;
        let chunk = chunk.map_err(|_| LinkError::TimedOut)??;
        let chunk = chunk.ok_or_else(|| LinkError::transport("the peer cannot serve a block now"))?;
        bytes.extend_from_slice(&chunk.bytes);
    }
    Ok(())
}

async fn reply(stream: &mut SendStream, block: Bytes) -> Result<(), LinkError> {
    // This fails only on a closed stream, which the write then reports.
    let _ = stream.set_priority(frame::priority_of(block.len()));
    frame::write(stream, Bytes::copy_from_slice(&(block.len() as u32).to_be_bytes())).await?;
    frame::write(stream, block).await
}
