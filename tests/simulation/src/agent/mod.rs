//! A seeded simulation of one agent's directory.
//!
//! [`world`] runs the agent's own `Mirror` against models of a disk, a service and the client, and writes down [`facts`].
//! [`checks`] judges those facts, and uses none of the product's code.

pub(crate) mod checks;
pub(crate) mod facts;
#[cfg(test)]
mod tests;
pub(crate) mod world;

/// What the seeds must lead to.
#[cfg(test)]
pub(crate) const LANDMARKS: [&str; 12] = [
    "agent: rolled back",
    "agent: fell back",
    "agent: skipped a withdrawn version",
    "agent: acked an overlay",
    "agent: gave up a reload",
    "agent: took an ack back",
    "agent: crashed",
    "agent: undid a switch",
    "agent: disk failed",
    "agent: check failed",
    "agent: reload failed",
    "agent: health failed",
];
