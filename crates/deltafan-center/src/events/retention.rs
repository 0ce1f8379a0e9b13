//! Dropping the oldest events, and the other writes that only time calls for.

use std::time::{Duration, Instant, SystemTime};

use deltafan_api::{Event, Refusal};
use tokio::time::sleep;

use super::journal::{Trim, size_of};
use super::{Events, decode};
use crate::machine::rows;
use crate::store::Batch;

const PERIOD: Duration = Duration::from_secs(1);
const LONGEST_AGE_CHECK_PERIOD: Duration = Duration::from_secs(10 * 60);
/// So few that no publish waits long behind their commit.
const TRIMMED_AT_ONCE: usize = 512;
/// Full events drop this fraction of their size, which makes for fewer deletes.
const TRIM_FRACTION: u64 = 128;

/// Events are kept until they pass either bound.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Retention {
    pub(crate) age: Duration,
    pub(crate) size_bytes: u64,
}

impl Events {
    /// Runs for good.
    pub(crate) async fn keep_tidy(&self, retention: Retention) {
        let mut check_age_at = Instant::now();
        loop {
            let size_bytes = self.shared.journal.lock().size_bytes();
            let mut has_trimmed = false;
            if let Some(size_bytes) = size_bytes
                && (size_bytes > retention.size_bytes || check_age_at <= Instant::now())
            {
                match self.plan_trim(size_bytes, retention).await {
                    Ok(Some(trim)) => {
                        self.shared.journal.lock().trim(trim);
                        has_trimmed = true;
                    }
                    Ok(None) => {
                        check_age_at = Instant::now() + (retention.age / 16).min(LONGEST_AGE_CHECK_PERIOD)
                    }
                    Err(error) => tracing::warn!(%error, "cannot drop old events yet"),
                }
            }
            let wants_a_commit = {
                let mut journal = self.shared.journal.lock();
                journal.forget_old_windows(Instant::now());
                journal.wants_a_commit(Instant::now())
            };
            if !(wants_a_commit && self.store.commit(Batch::new()).await.is_ok() && has_trimmed) {
                sleep(PERIOD).await;
            }
        }
    }

    async fn plan_trim(&self, size_bytes: u64, retention: Retention) -> Result<Option<Trim>, Refusal> {
        let surplus_bytes = match size_bytes.saturating_sub(retention.size_bytes) {
            0 => 0,
            over => over + retention.size_bytes / TRIM_FRACTION,
        };
        let is_old =
            |event: Event| SystemTime::now().duration_since(event.at.0).is_ok_and(|it| it >= retention.age);
        let mut trim = Trim { through: 0, size_bytes: 0 };
        for row in self.scan((self.dropped(), self.newest() + 1), TRIMMED_AT_ONCE, false).await? {
            // A row that cannot be read is of no use, and must not keep those behind it for good.
            if trim.size_bytes >= surplus_bytes && !decode(&row.value).map_or(true, is_old) {
                break;
            }
            let through = rows::key_number(&row.key).unwrap_or(trim.through);
            trim = Trim { through, size_bytes: trim.size_bytes + size_of(&row) };
        }
        Ok((trim.through > 0).then_some(trim))
    }
}
