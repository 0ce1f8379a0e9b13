//! The one thread on which large values are checked, one at a time.
//!
//! A lock would bound what is in use at once. But the allocator keeps freed memory for the thread that used it, so
//! taking turns on many threads would still add up.

use std::sync::{LazyLock, mpsc};
use std::thread;

type Check = Box<dyn FnOnce() + Send>;

/// Each caller waits for its check, so the queue is no longer than the number of threads that run jobs.
static QUEUE: LazyLock<mpsc::Sender<Check>> = LazyLock::new(|| {
    let (queue, checks) = mpsc::channel::<Check>();
    let work = move || checks.into_iter().for_each(|check| check());
    let thread = thread::Builder::new().name("validation".into()).spawn(work);
    thread.expect("the operating system refused a thread for validation");
    queue
});

/// Starts the thread if need be. It takes its priority from the caller.
pub(super) fn open() {
    LazyLock::force(&QUEUE);
}

/// Runs `check` after those that came before it, and waits for it.
pub(super) fn run<Outcome: Send + 'static>(check: impl FnOnce() -> Outcome + Send + 'static) -> Outcome {
    let (reply, outcome) = mpsc::channel();
    _ = QUEUE.send(Box::new(move || _ = reply.send(check())));
    outcome.recv().expect("the thread for validation ends only by a panic")
}
