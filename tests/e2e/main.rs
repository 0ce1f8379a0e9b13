//! End-to-end tests: the real binaries on real sockets and disks, one module per topic.
//! [`fleet`] is the harness that they share.

mod fleet;
