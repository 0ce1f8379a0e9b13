//! Work that would hold up the tasks that share a thread with it.

use tokio::runtime::Handle;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

/// Few, so that bulk work leaves both processors and blocking threads for the store's commits.
const BULK_THREADS: usize = 2;

/// As [`run`], for work that no publish waits for. It takes turns with all other such work, so cut a long
/// task into pieces.
pub(crate) async fn run_bulk<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    static TURNS: Semaphore = Semaphore::const_new(BULK_THREADS);
    let turn = TURNS.acquire().await;
    // The thread holds the turn, because the work goes on if the caller is dropped.
    run(move || {
        let _turn = turn;
        work()
    })
    .await
}

/// Runs `work` on a thread of its own. A panic in it goes on in the caller.
pub(crate) async fn run<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await.map_err(tokio::task::JoinError::try_into_panic) {
        Ok(outcome) => outcome,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        // The runtime is shutting down, and drops this task next.
        Err(Err(_)) => std::future::pending().await,
    }
}

/// Runs `task` on a thread of its own, until it ends or this call is dropped. A message for the task then
/// wakes one thread, where the shared runtime would wake two, and no other task can delay it.
pub(crate) async fn run_task(task: impl Future<Output = ()> + Send + 'static) {
    let (runtime, dropped) = (Handle::current(), CancellationToken::new());
    let _cancel_when_dropped = dropped.clone().drop_guard();
    run(move || runtime.block_on(dropped.run_until_cancelled(task))).await;
}
