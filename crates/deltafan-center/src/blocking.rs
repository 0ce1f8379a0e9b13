//! Work that would hold up the tasks that share a thread with it.

use std::sync::LazyLock;

use tokio::runtime::{Builder, Handle, Runtime};
use tokio::sync::Semaphore;
use tokio::task::{JoinError, JoinHandle};
use tokio_util::sync::CancellationToken;

/// Bulk work shares this many threads, which bounds its memory.
const BULK_THREADS: usize = 2;
/// How far behind the center's other threads those of [`run_behind`] stand.
const NICENESS: i32 = 10;

/// A thread cannot raise its priority again, so these have a pool of their own.
static BEHIND: LazyLock<Runtime> = LazyLock::new(|| {
    // On Linux this sets the calling thread's priority. If it fails, the work only competes on equal terms.
    let lower_priority = || _ = rustix::process::nice(NICENESS);
    let runtime = Builder::new_current_thread().thread_name("behind").on_thread_start(lower_priority).build();
    runtime.expect("a runtime without I/O needs nothing of the operating system")
});

/// Runs `work` on a thread of its own. A panic in it goes on in the caller.
pub(crate) async fn run<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    join(tokio::task::spawn_blocking(work)).await
}

/// As [`run`], on a thread that gives its processor up to publishes.
pub(crate) async fn run_behind<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    join(BEHIND.spawn_blocking(work)).await
}

/// As [`run_behind`], taking turns with all other such work. Cut a long task into pieces.
pub(crate) async fn run_bulk<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    static TURNS: Semaphore = Semaphore::const_new(BULK_THREADS);
    let turn = TURNS.acquire().await;
    // The thread holds the turn, because the work goes on if the caller is dropped.
    run_behind(move || {
        let _turn = turn;
        work()
    })
    .await
}

/// Frees something large on another thread. Outside a runtime, as in a simulation, it frees it here.
pub(crate) fn drop_elsewhere(large: impl Send + 'static) {
    if Handle::try_current().is_ok() {
        BEHIND.spawn_blocking(move || drop(large));
    }
}

async fn join<T>(thread: JoinHandle<T>) -> T {
    match thread.await.map_err(JoinError::try_into_panic) {
        Ok(outcome) => outcome,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        // The runtime is shutting down, and drops this task next.
        Err(Err(_)) => std::future::pending().await,
    }
}

/// Runs `task` on a thread of its own, until it ends or this call is dropped. A message for the task then
/// wakes one thread, where the shared runtime would wake two, and no other task can delay it.
pub(crate) async fn run_task<T: Send + 'static>(task: impl Future<Output = T> + Send + 'static) -> T {
    let (runtime, dropped) = (Handle::current(), CancellationToken::new());
    let _cancel_when_dropped = dropped.clone().drop_guard();
    let outcome = run(move || runtime.block_on(dropped.run_until_cancelled(task))).await;
    outcome.expect("only dropping this call cancels the task")
}
