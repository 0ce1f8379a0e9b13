//! The store and the keys, on real SQLite files and a real PostgreSQL.

mod both_back_ends;
mod damage;
mod keys;
mod lease;
mod postgres_tls;
mod proxy;
#[path = "../../../../tests/e2e/fleet/postgres.rs"]
#[allow(dead_code)]
mod server;
mod site;
mod sqlite;
