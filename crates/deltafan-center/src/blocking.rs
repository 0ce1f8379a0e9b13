//! Moving slow work to other threads, so that it does not hold up the async tasks.

use std::sync::LazyLock;

use tokio::runtime::{Builder, Handle, Runtime};
use tokio::sync::Semaphore;
use tokio::task::{JoinError, JoinHandle};
use tokio_util::sync::CancellationToken;

/// Bulk work shares this many threads, which bounds its memory.
const BULK_THREADS: usize = 2;
/// The threads of [`run_behind`] have a priority that is this much lower than the center's others.
const NICENESS: i32 = 10;

/// A thread cannot raise its priority again, so the threads with a low priority have a pool of their own.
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

/// As [`run`], but with a low priority, so that publishes get the processor first.
pub(crate) async fn run_behind<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    join(BEHIND.spawn_blocking(work)).await
}

/// As [`run_behind`], but only [`BULK_THREADS`] such calls run at once. So cut a long task into several calls.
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
        Ok(result) => result,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        // The runtime is shutting down, and drops this task next.
        Err(Err(_)) => std::future::pending().await,
    }
}

/// Runs `task` on a thread of its own, until it ends or this call is dropped. A message for the task then
/// wakes one thread, where the shared runtime would wake two, and no other task can delay it.
pub(crate) async fn run_task<T: Send + 'static>(task: impl Future<Output = T> + Send + 'static) -> T {
    let runtime = Handle::current();
    let dropped = CancellationToken::new();
    let _cancel_when_dropped = dropped.clone().drop_guard();
    let result = run(move || runtime.block_on(dropped.run_until_cancelled(task))).await;
    result.expect("only dropping this call cancels the task")
}
