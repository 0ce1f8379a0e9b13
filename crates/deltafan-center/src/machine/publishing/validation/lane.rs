//! The one thread on which large values are checked, one at a time.
//!
//! A lock would also let only one check run at a time. But the allocator keeps freed memory for the thread that used
//! it, so checks that took turns on many threads would still add up to much memory.

use std::sync::{LazyLock, mpsc};
use std::thread;

type Check = Box<dyn FnOnce() + Send>;

/// Each caller waits for its check, so the queue is no longer than the number of threads that run jobs.
static QUEUE: LazyLock<mpsc::Sender<Check>> = LazyLock::new(|| {
    let (queue, checks) = mpsc::channel::<Check>();
    let work = move || {
        for check in checks {
            check();
        }
    };
    let thread = thread::Builder::new().name("validation".into()).spawn(work);
    thread.expect("the operating system refused a thread for validation");
    queue
});

/// Starts the thread if need be. It takes its priority from the caller.
pub(super) fn open() {
    LazyLock::force(&QUEUE);
}

/// Runs `check` after those that came before it, and waits for it.
pub(super) fn run<Output: Send + 'static>(check: impl FnOnce() -> Output + Send + 'static) -> Output {
    let (reply, output) = mpsc::channel();
    _ = QUEUE.send(Box::new(move || _ = reply.send(check())));
    output.recv().expect("the thread for validation ends only by a panic")
}
