//! Limits on what callers hold at once, overall and for each token.

use std::collections::HashMap;
use std::sync::Arc;

use deltafan_api::{ErrorCode, Refusal};
use parking_lot::Mutex;

use crate::Config;

/// Each kind of work has its own quota, so that none can keep another out.
pub(crate) struct Quotas {
    /// The connections that are busy with a call. Idle ones give way to new ones, and need no quota.
    pub(crate) connections: Quota,
    pub(crate) writes: Quota,
    pub(crate) reads: Quota,
    pub(crate) waits: Quota,
    pub(crate) upload_bytes: Quota,
}

impl Quotas {
    /// Unless a flag says otherwise, one token may hold half of each.
    pub(crate) fn new(config: &Config, max_connections: usize) -> Self {
        let quota = |flag, limit: usize, per_token: Option<usize>| {
            Quota::new(flag, limit, per_token.unwrap_or(limit.div_ceil(2)))
        };
        let connections_per_token = config.max_connections_per_token.unwrap_or(max_connections.div_ceil(2));
        Self {
            // The listener enforces the overall limit.
            connections: Quota::new("--max-connections", usize::MAX, connections_per_token),
            writes: quota("--max-calls", config.max_calls, config.max_calls_per_token),
            reads: quota("--max-calls", config.max_calls, config.max_calls_per_token),
            waits: quota("--max-waits", config.max_waits, config.max_waits_per_token),
            upload_bytes: Quota::new(
                "--max-upload-memory",
                config.upload_memory_bytes(),
                config.upload_memory_bytes_per_token(),
            ),
        }
    }
}

/// An amount that tokens take from and give back.
#[derive(Clone)]
pub(crate) struct Quota {
    /// The flag of the overall limit. That of a token's limit adds `-per-token`.
    flag: &'static str,
    limit: usize,
    limit_per_token: usize,
    held: Arc<Mutex<Held>>,
}

#[derive(Default)]
struct Held {
    total: usize,
    /// By token id. Only a token that holds something has an entry.
    by_token: HashMap<String, usize>,
}

/// A part of a [`Quota`], which goes back when this is dropped.
pub(crate) struct Permit {
    quota: Quota,
    token_id: String,
    amount: usize,
}

impl Quota {
    fn new(flag: &'static str, limit: usize, limit_per_token: usize) -> Self {
        Self { flag, limit, limit_per_token, held: Arc::default() }
    }

    /// Takes `amount` for a token, or refuses at once.
    pub(crate) fn take(&self, token_id: &str, amount: usize) -> Result<Permit, Refusal> {
        let mut permit = Permit { quota: self.clone(), token_id: token_id.to_owned(), amount: 0 };
        permit.grow_to(amount).map(|()| permit)
    }
}

impl Permit {
    /// Takes what the permit lacks of `amount`. After a refusal it holds what it held before.
    pub(crate) fn grow_to(&mut self, amount: usize) -> Result<(), Refusal> {
        let more = amount.saturating_sub(self.amount);
        let Quota { flag, limit, limit_per_token, held } = &self.quota;
        let busy = |cause| Err(Refusal::new(ErrorCode::Busy, format!("{cause}; try again shortly")));
        let mut held = held.lock();
        if more > limit - held.total {
            return busy(format!("the center is at its {flag}"));
        }
        let own = held.by_token.get(&self.token_id).copied().unwrap_or(0);
        if more > limit_per_token - own {
            return busy(format!("this token is at the center's {flag}-per-token"));
        }
        held.by_token.insert(self.token_id.clone(), own + more);
        held.total += more;
        self.amount += more;
        Ok(())
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut held = self.quota.held.lock();
        held.total -= self.amount;
        if let Some(own) = held.by_token.get_mut(&self.token_id) {
            *own -= self.amount;
            if *own == 0 {
                held.by_token.remove(&self.token_id);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_names_the_limit_that_was_met_and_nothing_stays_of_dropped_permits() {
        let quota = Quota::new("--max-things", 5, 3);
        let mut first = quota.take("first", 2).unwrap();
        assert!(first.grow_to(4).unwrap_err().message.contains("--max-things-per-token;"));
        first.grow_to(3).unwrap();
        let second = quota.take("second", 2).unwrap();
        assert!(quota.take("third", 1).err().unwrap().message.contains("--max-things;"));

        drop((first, second));
        let held = quota.held.lock();
        assert_eq!((held.total, held.by_token.len()), (0, 0));
    }
}
