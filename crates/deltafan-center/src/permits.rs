//! Limits on what callers hold at once, overall and for each token.

use std::sync::Arc;

use deltafan_api::{ErrorCode, Refusal};
use deltafan_server::quota::{Full, Limit, Quota};
use parking_lot::Mutex;

use crate::Config;

/// Each kind of work has permits of its own, so that none can keep another out.
pub(crate) struct Quotas {
    /// The connections that are busy with a call. Idle ones give way to new ones, and need no permit.
    pub(crate) connections: Permits,
    pub(crate) writes: Permits,
    pub(crate) reads: Permits,
    pub(crate) waits: Permits,
    pub(crate) upload_bytes: Permits,
    /// The bytes of the blobs that wait for a publish.
    pub(crate) unpublished_bytes: Permits,
}

impl Quotas {
    /// Unless a flag says otherwise, one token may hold half of each quota.
    pub(crate) fn new(config: &Config, max_connections: usize) -> Self {
        let halved = |flag, overall: usize, per_token: Option<usize>| {
            Permits::new(flag, overall, per_token.unwrap_or(overall.div_ceil(2)))
        };
        let connections_per_token = config.max_connections_per_token.unwrap_or(max_connections.div_ceil(2));
        Self {
            // The listener enforces the overall limit.
            connections: Permits::new("--max-connections", usize::MAX, connections_per_token),
            writes: halved("--max-calls", config.max_calls, config.max_calls_per_token),
            reads: halved("--max-calls", config.max_calls, config.max_calls_per_token),
            waits: halved("--max-waits", config.max_waits, config.max_waits_per_token),
            unpublished_bytes: halved(
                "--max-unpublished-size",
                config.max_unpublished_size,
                config.max_unpublished_size_per_token,
            ),
            upload_bytes: Permits::new(
                "--max-upload-memory",
                config.upload_memory_bytes(),
                config.upload_memory_bytes_per_token(),
            ),
        }
    }
}

/// A quota that any thread can take from.
#[derive(Clone)]
pub(crate) struct Permits {
    /// The flag that sets the overall limit. The flag for one token's limit is this with `-per-token` added.
    flag: &'static str,
    limit: Limit,
    quota: Arc<Mutex<Quota<String>>>,
}

/// A part of a quota, which goes back when this is dropped.
pub(crate) struct Permit {
    permits: Permits,
    token_id: String,
    amount: usize,
}

impl Permits {
    fn new(flag: &'static str, overall: usize, per_token: usize) -> Self {
        Self { flag, limit: Limit { overall, per_token }, quota: Arc::default() }
    }

    /// Takes `amount` for a token, or refuses at once.
    pub(crate) fn take(&self, token_id: &str, amount: usize) -> Result<Permit, Refusal> {
        let mut permit = Permit { permits: self.clone(), token_id: token_id.to_owned(), amount: 0 };
        permit.grow_to(amount)?;
        Ok(permit)
    }
}

impl Permit {
    pub(crate) fn token_id(&self) -> &str {
        &self.token_id
    }

    /// Takes more of the quota, until the permit holds `amount`. After a refusal it holds what it held before.
    pub(crate) fn grow_to(&mut self, amount: usize) -> Result<(), Refusal> {
        let Permits { flag, limit, quota } = &self.permits;
        let more = amount.saturating_sub(self.amount);
        let mut quota = quota.lock();
        quota.check(Some(&self.token_id), more, *limit).map_err(|full| {
            let cause = match full {
                Full::Overall(_) => format!("the center is at its {flag}"),
                Full::Token(_) => format!("this token is at the center's {flag}-per-token"),
            };
            Refusal::new(ErrorCode::Busy, format!("{cause}; try again shortly"))
        })?;
        quota.take(Some(&self.token_id), more);
        self.amount += more;
        Ok(())
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.permits.quota.lock().give_back(Some(&self.token_id), self.amount);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_names_the_flag_and_a_dropped_permit_makes_room() {
        let permits = Permits::new("--max-things", 5, 3);
        let mut first = permits.take("first", 2).unwrap();
        assert!(first.grow_to(4).unwrap_err().message.contains("--max-things-per-token;"));
        first.grow_to(3).unwrap();
        let _second = permits.take("second", 2).unwrap();
        assert!(permits.take("third", 1).err().unwrap().message.contains("--max-things;"));

        drop(first);
        assert!(permits.take("third", 3).is_ok());
    }
}
