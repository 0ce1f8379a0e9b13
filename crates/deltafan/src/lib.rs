//! Gets a change from one center to 100,000 edges in about a second, and proves which applied it.

pub mod agent;
