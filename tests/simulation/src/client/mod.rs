//! A seeded simulation of one client among relays that fail.
//!
//! The fleet's world gives each edge one transport and a token that never ends. This one runs the client's whole
//! [`Driver`](deltafan_client::machine::Driver) instead, against stand-ins for the relays and the center. [`world`] writes
//! down [`facts`], and [`checks`] judges them without any of the product's code.

pub(crate) mod checks;
mod facts;
#[cfg(test)]
mod tests;
pub(crate) mod world;

#[cfg(test)]
pub(crate) use self::tests::landmarks;
