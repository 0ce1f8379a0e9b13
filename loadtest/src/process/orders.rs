//! Lines from the conductor, for a child whose main thread is busy with sockets.

use std::io;
use std::sync::mpsc::{Receiver, sync_channel};

use mio::{Poll, Token, Waker};

/// The token with which the poll reports that a line is waiting.
pub(crate) const TOKEN: Token = Token(usize::MAX);

/// Forwards standard input, and ends the process where that ends.
pub(crate) fn listen(poll: &Poll) -> io::Result<Receiver<String>> {
    let waker = Waker::new(poll.registry(), TOKEN)?;
    let (sender, receiver) = sync_channel(1);
    std::thread::spawn(move || {
        for line in io::stdin().lines().map_while(Result::ok) {
            if sender.send(line).is_err() || waker.wake().is_err() {
                break;
            }
        }
        std::process::exit(0);
    });
    Ok(receiver)
}
