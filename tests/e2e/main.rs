//! End-to-end tests: the real binaries on real sockets and disks, one module per topic.
//! [`fleet`] is the harness that they share.

mod agent;
mod blobs;
mod center;
mod certificates;
mod chaos;
mod cli;
mod configuration;
mod deployment;
mod events;
mod feature_flags;
mod fleet;
mod gateways;
mod guards;
mod kafka;
mod lists;
mod monitoring;
mod nginx_front;
mod python_edge;
mod recipes;
mod relay;
mod rollouts;
mod secrets;
mod standards;
mod store;
mod tiers;
mod validation;
