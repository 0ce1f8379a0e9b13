//! What callers ask of the center, and the replies that read the other parts.

pub(super) mod calls;
pub(super) mod paging;
pub(super) mod queries;
pub(super) mod request;
