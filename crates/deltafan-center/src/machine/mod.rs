//! Everything that the center decides, as one state machine.
//!
//! Events go in through the `handle_*` methods of [`Center`], and work comes out of [`Center::poll`].
//! There is no I/O, clock or randomness here, and equal events give equal output, so a simulation can
//! replay it. It knows nothing of leases or HTTP, and of tokens only their ids.
//!
//! The folders follow a change: `publishing` commits it, `delivering` sends it, `counting` learns who
//! applied it, and `asking` tells callers. `running` has what the machine exchanges with its shell.
//! `channel` joins the parts of one channel, and `center` joins the channels.
//!
//! No step takes long. Long work is handed out as a [`Job`], or is done as a sweep that pauses with
//! [`Output::Yield`].

mod asking;
mod center;
mod channel;
mod channels;
mod context;
mod counting;
mod delivering;
mod publishing;
mod running;

#[cfg(test)]
mod tests;

pub(crate) use self::asking::Quota;
pub(crate) use self::asking::queries::private_keys::has_private_key;
pub use self::asking::{
    AnyRequest, Idempotency, Read, Reply, Request, RequestId, Response, Scope, Write, Writer,
};
pub use self::center::Center;
pub use self::counting::gauges::{Gauges, Totals};
pub use self::counting::identity::{BoundToken, is_id_taken};
pub use self::counting::ledger::{LedgerLoader, LoadedLedger};
pub use self::delivering::link::{Admitted, LinkId};
pub use self::publishing::blob_access::BlobAccess;
pub(crate) use self::publishing::log::LargeValue;
pub(crate) use self::publishing::restore::RestoreMarker;
pub use self::publishing::restore::mark_restored;
pub use self::running::job::{Finished, Job};
pub use self::running::load::Loader;
pub use self::running::output::{CommitId, Output};
pub use self::running::settings::Settings;
pub use self::running::time::Now;
pub use self::running::work::JobKind;
pub use crate::rows::LoadError;
pub use deltafan_server::quota::Limit;
