//! Questions that span channels, read a slice at a time.
//!
//! Each row is true of the moment at which it was read, and the rows are read over some milliseconds.

use crate::machine::asking::request::Response;
use crate::machine::channels::Channels;
use crate::machine::context::Context;

/// The whole center, for reading.
pub(in crate::machine) struct Catalog<'a> {
    pub(in crate::machine) channels: &'a Channels,
    pub(in crate::machine) context: &'a Context,
}

/// Reads one slice with each call, and gives the response with the last.
pub(in crate::machine) type Listing = Box<dyn FnMut(&Catalog) -> Option<Response> + Send>;
