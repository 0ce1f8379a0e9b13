//! How many connections the relay holds, overall and for each token.

use std::sync::Arc;

use deltafan_core::TokenId;
use deltafan_server::quota::{Limit, Quota};
use parking_lot::Mutex;
use tokio::sync::Semaphore;

/// For downloads, a token may go over its limit by this many connections plus a hundredth of the limit. Otherwise a
/// token whose streams fill its limit could never fetch a blob.
const SPARE_FOR_DOWNLOADS: usize = 4;

/// A token has as many connections as it may.
#[derive(Debug, thiserror::Error)]
#[error("this token has {limit} connections to this relay, which is all that its {flag} allows")]
pub(crate) struct TokenIsFull {
    limit: usize,
    flag: &'static str,
}

/// What decides how many connections a request's token may have.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Usage {
    /// Whether the token is bound to one edge.
    pub(crate) token_is_bound: bool,
    /// Whether the request is for a block of a blob.
    pub(crate) is_download: bool,
}

#[derive(Debug)]
pub(crate) struct Connections {
    room: Semaphore,
    limit: Limit,
    by_token: Mutex<Quota>,
    max_per_bound_token: usize,
}

impl Connections {
    pub(crate) fn new(limit: Limit, max_per_bound_token: usize) -> Self {
        Self {
            room: Semaphore::new(limit.overall.min(Semaphore::MAX_PERMITS)),
            limit,
            by_token: Mutex::default(),
            max_per_bound_token,
        }
    }

    pub(crate) fn max_connections(&self) -> usize {
        self.limit.overall
    }

    /// Room for one more connection, if there is any now.
    pub(crate) fn try_admit(self: &Arc<Self>) -> Option<Permit> {
        self.room.try_acquire().ok()?.forget();
        Some(Permit { connections: Arc::clone(self), token: None, is_overflow: false })
    }

    /// A permit for a connection that found no room, and will get one short response. The caller bounds how many of
    /// these there are.
    pub(crate) fn overflow(self: &Arc<Self>) -> Permit {
        Permit { connections: Arc::clone(self), token: None, is_overflow: true }
    }

    /// Waits for room for one more connection.
    pub(crate) async fn admit(self: &Arc<Self>) -> Option<Permit> {
        self.room.acquire().await.ok()?.forget();
        Some(Permit { connections: Arc::clone(self), token: None, is_overflow: false })
    }
}

/// One open connection, counted for as long as its socket is open, whether or not it is subscribed.
#[derive(Debug)]
pub(crate) struct Permit {
    connections: Arc<Connections>,
    /// The token that the connection counts against, once a request has shown one.
    token: Option<TokenId>,
    /// Whether the connection is beyond the relay's limit, and so took no room.
    is_overflow: bool,
}

impl Permit {
    pub(crate) fn is_overflow(&self) -> bool {
        self.is_overflow
    }

    /// Counts the connection against `token`, in place of the token of any earlier request on it. `token`
    /// is replaced by an equal id that shares its memory with the token's other connections.
    pub(crate) fn count_against(&mut self, token: &mut TokenId, usage: Usage) -> Result<(), TokenIsFull> {
        if let Some(own) = self.token.as_ref().filter(|own| *own == token) {
            *token = own.clone();
            return Ok(());
        }
        let mut quota = self.connections.by_token.lock();
        let bound_limit = self.connections.max_per_bound_token;
        if let Some(earlier) = self.token.take() {
            quota.give_back(Some(&earlier), 1);
        }
        if usage.token_is_bound && quota.used_by(token) >= bound_limit {
            return Err(TokenIsFull { limit: bound_limit, flag: "--max-connections-per-bound-token" });
        }
        // The total was checked when the connection was admitted.
        let limit = self.connections.limit.per_token;
        let spare = if usage.is_download { SPARE_FOR_DOWNLOADS + limit / 100 } else { 0 };
        if quota.used_by(token) >= limit.saturating_add(spare) {
            return Err(TokenIsFull { limit, flag: "--max-connections-per-token" });
        }
        *token = self.token.insert(quota.take_sharing(token)).clone();
        Ok(())
    }

    /// Whether over half of the relay's connections, or of this one's token's, are taken.
    pub(crate) fn is_crowded(&self) -> bool {
        let Connections { room, limit, by_token, .. } = &*self.connections;
        room.available_permits() < limit.overall / 2
            || self.token.as_ref().is_some_and(|token| by_token.lock().used_by(token) > limit.per_token / 2)
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        if let Some(token) = &self.token {
            self.connections.by_token.lock().give_back(Some(token), 1);
        }
        if !self.is_overflow {
            self.connections.room.add_permits(1);
        }
    }
}
