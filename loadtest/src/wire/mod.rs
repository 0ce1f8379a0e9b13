//! Sockets and framing for the generator and the floor.
//!
//! These are written by hand because a general WebSocket or HTTP client costs more per connection than
//! the relay that it would be measuring.

pub(crate) mod http;
pub(crate) mod socket;
pub(crate) mod tls;
pub(crate) mod websocket;
