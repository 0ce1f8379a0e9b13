//! Reads the bodies of requests within one budget of memory.
//!
//! The credential may be inside the body, so it must be read before the client is known.

use std::{fmt::Display, time::Duration};

use bytes::Bytes;
use deltafan_server::HttpError;
use futures_util::{Stream, StreamExt};
use tokio::{sync::Semaphore, time::timeout};

use crate::refusal::{malformed, unavailable};

/// This leaves room for a Nacos client, which lists up to 3,000 configurations in one request.
const MAX_BYTES: usize = 1 << 20;
/// This much of each body does not count against the budget, so that large bodies cannot keep the usual ones out.
pub(crate) const FREE_BYTES: usize = 16 << 10;
const BUDGET_BYTES: usize = 64 << 20;
const TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) struct Budget(Semaphore);

impl Default for Budget {
    fn default() -> Self {
        Self(Semaphore::new(BUDGET_BYTES))
    }
}

impl Budget {
    pub(crate) async fn read(
        &self,
        mut pieces: impl Stream<Item = Result<Bytes, impl Display>> + Unpin,
    ) -> Result<Vec<u8>, HttpError> {
        let read = async {
            let mut body = Vec::new();
            // Each permit pays for `FREE_BYTES` more.
            let mut permits = Vec::new();
            while let Some(piece) = pieces.next().await {
                let piece = piece.map_err(|cause| malformed(format!("the body broke off: {cause}")))?;
                let size = body.len() + piece.len();
                if size > MAX_BYTES {
                    return Err(HttpError::too_large(
                        "message_too_large",
                        "a request may have at most 1 MiB",
                    ));
                }
                while size > FREE_BYTES * (permits.len() + 1) {
                    let busy = |_| unavailable("this relay is reading too many large requests");
                    permits.push(self.0.try_acquire_many(FREE_BYTES as u32).map_err(busy)?);
                }
                body.extend_from_slice(&piece);
            }
            Ok(body)
        };
        timeout(TIMEOUT, read).await.unwrap_or_else(|_| Err(malformed("the body did not arrive in time")))
    }
}
