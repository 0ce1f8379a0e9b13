//! The two forms in which an application can hold a version's content.

use deltafan_core::{Content, Manifest};

/// How an application is given a version's content: as a [`Content`], which is all in memory, or as a [`Manifest`],
/// whose large values stay on disk.
pub trait Holding: Clone + TryFrom<Manifest> + Into<Manifest> {}

impl Holding for Content {}
impl Holding for Manifest {}
