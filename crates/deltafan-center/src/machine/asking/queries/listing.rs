//! Questions that span channels, and are read a slice at a time.
//!
//! A listing is not a snapshot. Each row is true of the moment at which it was read, and the rows are read over
//! some milliseconds.

use deltafan_api::Refusal;

use crate::machine::channels::Channels;
use crate::machine::context::Context;

/// The whole center, for reading.
pub(in crate::machine) struct Catalog<'a> {
    pub(in crate::machine) channels: &'a Channels,
    pub(in crate::machine) context: &'a Context,
}

/// Reads one slice each time that it is called. It gives `None` until the last slice, and then its result.
pub(in crate::machine) type Listing<Body> = Box<dyn FnMut(&Catalog) -> Option<Result<Body, Refusal>> + Send>;
