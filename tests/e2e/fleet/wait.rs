//! Waiting for conditions, so that no test sleeps for one.

use std::time::{Duration, Instant};

/// How long anything may take before the test fails. Generous, because test machines are often busy.
pub(crate) const PATIENCE: Duration = Duration::from_secs(45);

/// Polls until `probe` gives a value.
pub(crate) async fn eventually_some<T>(what: &str, probe: impl AsyncFnMut() -> Option<T>) -> T {
    poll(probe).await.unwrap_or_else(|| panic!("gave up waiting until {what}"))
}

/// Polls until `condition` holds: `eventually("the file is there", async || path.exists()).await`.
pub(crate) async fn eventually(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    eventually_some(what, async || condition().await.then_some(())).await;
}

/// Awaits `future`, and fails the test if it hangs.
pub(crate) async fn within<T>(what: &str, future: impl Future<Output = T>) -> T {
    tokio::time::timeout(PATIENCE, future).await.unwrap_or_else(|_| panic!("gave up waiting for {what}"))
}

pub(super) async fn poll<T>(mut probe: impl AsyncFnMut() -> Option<T>) -> Option<T> {
    let started = Instant::now();
    while started.elapsed() < PATIENCE {
        if let Some(value) = probe().await {
            return Some(value);
        }
        let pause = (started.elapsed() / 10).clamp(Duration::from_millis(5), Duration::from_millis(100));
        tokio::time::sleep(pause).await;
    }
    None
}
