//! Everything that the center decides, as one state machine.
//!
//! Events go in through the `handle_*` methods of [`Center`], and work comes out of [`Center::poll`].
//! There is no I/O, clock or randomness here, and equal events give equal output, so a simulation can
//! replay it. It knows nothing of leases or HTTP, and of tokens only their ids.
//!
//! The modules stand below in layers, and each uses only those before it. No step takes long: what
//! could is handed out as a [`Job`], or is a sweep that pauses with [`Output::Yield`].

// Words and small tools.
mod aging;
mod blob_access;
mod counting;
mod link;
mod outbox;
mod paging;
mod relays;
mod request;
pub(crate) mod rows;
mod serials;
mod settings;
mod signer;
mod time;
mod work;

// The parts: the ledger, then rollouts, then the log, then those that read them.
mod audit;
mod crossed_answers;
mod decisions;
mod feed;
mod fetch;
mod gauges;
mod ledger;
mod lockouts;
mod log;
mod privileges;
mod recoveries;
mod redelivery;
mod restore;
mod retry;
mod rollout;
mod status;
mod validation;
mod writes;

// What joins them.
mod calls;
mod center;
mod channel;
mod channels;
mod context;
mod identity;
mod job;
mod load;
mod output;
mod queries;
mod tours;

#[cfg(test)]
mod tests;

pub use self::blob_access::BlobAccess;
pub use self::center::Center;
pub use self::gauges::{Gauges, Totals};
pub use self::identity::{BoundToken, is_id_taken};
pub use self::job::{Finished, Job};
pub use self::ledger::{LedgerLoader, LoadedLedger};
pub use self::link::{Admitted, LinkId};
pub use self::load::Loader;
pub(crate) use self::log::LargeValue;
pub use self::output::{CommitId, Output};
pub(crate) use self::queries::private_keys::has_private_key;
pub use self::request::{Idempotency, Read, Reply, Request, RequestId, Response, Scope, Write, Writer};
pub(crate) use self::restore::RestoreMarker;
pub use self::rows::LoadError;
pub use self::settings::Settings;
pub use self::time::Now;
pub use self::work::JobKind;
pub use deltafan_server::quota::Limit;
