//! This crate owns the gateways: the configuration protocols of Nacos and Apollo, served from a relay's channels.
//!
//! It must know nothing of the relay but the traits in `relay.rs`. The relay in turn knows nothing of the two
//! protocols but their ports.
//!
//! A request takes this path:
//!
//! 1. `serve` hands its connection to `nacos` or `apollo`. `peer` checks the client's credential.
//! 2. The protocol turns the request into *items*: the keys or whole channels that the client listens to.
//! 3. `edge_table` finds or makes the one [`Edge`] of that client instance. The protocol notes there which items
//!    the client has.
//! 4. `edge` works out the acks and nacks that follow, and the relay takes them as [`Step`]s.

mod access_keys;
mod apollo;
mod body;
mod edge;
mod edge_table;
mod gateways;
mod http1;
mod nacos;
mod peer;
mod refusal;
mod relay;
mod serve;
mod settings;
mod texts;
mod view;
mod who;

pub use edge::{Edge, Step};
pub use gateways::Gateways;
pub use nacos::GRPC_PORT_OFFSET;
pub use relay::{Connection, Relay};
pub use serve::Protocol;
pub use settings::Settings;
pub use view::View;
pub use who::Who;
