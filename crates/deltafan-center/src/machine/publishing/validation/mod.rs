//! Refusing values that do not parse in the format that their key's extension names. All of it runs in jobs.

mod lane;
mod syntax;
mod toml;
mod yaml;

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytesize::ByteSize;
use deltafan_api::{ErrorCode, Refusal};
use deltafan_core::{Change, ChannelName, Key, Manifest, Value};

use self::syntax::{Fault, Format};
use crate::machine::publishing::blob_access::BlobAccess;
use crate::machine::publishing::log::Latest;

/// A value of up to this size is checked on its job's own thread. A larger one waits for the [`lane`] before it is even
/// read, so memory does not grow with the number of writes.
const SMALL_BYTES: u64 = 8 << 10;
/// One write begins no further value after its checks have taken this long. A format's size limit bounds the time for each.
const MAX_TIME: Duration = Duration::from_secs(20);

/// What came of one value.
struct Checked {
    /// `None` if the value could not be read.
    result: Option<Result<(), Fault>>,
    /// This leaves out the time that it waited for other writes' values.
    took: Duration,
}

pub(crate) struct Validator {
    channel: ChannelName,
    blobs: Arc<dyn BlobAccess>,
    is_secret: bool,
}

impl Validator {
    pub(crate) fn new(latest: &Latest, blobs: &Arc<dyn BlobAccess>, is_secret: bool) -> Self {
        // A thread inherits its priority. So start the lane here, and not in a dry run's job, which has a low one.
        lane::open();
        Self { channel: latest.channel.clone(), blobs: Arc::clone(blobs), is_secret }
    }

    /// `None` unless the channel validates its values.
    pub(crate) fn of(latest: &Latest, blobs: &Arc<dyn BlobAccess>) -> Option<Self> {
        latest.state.record.validates.then(|| Self::new(latest, blobs, latest.state.record.secret))
    }

    /// Checks the values in which `new` differs from `old`.
    pub(crate) fn check(&self, old: &Manifest, new: &Manifest) -> Result<(), Refusal> {
        self.check_each(&old.diff(new), |key| {
            let message = format!("the value of {key:?} cannot be read to validate it; try again");
            Err(Refusal::new(ErrorCode::Unavailable, message))
        })
    }

    /// For a dry run, which may name blobs that were never uploaded.
    pub(crate) fn check_uploaded(&self, changes: &[Change<Value>]) -> Result<(), Refusal> {
        self.check_each(changes, |_| Ok(()))
    }

    fn check_each(
        &self,
        changes: &[Change<Value>],
        if_unreadable: impl Fn(&Key) -> Result<(), Refusal>,
    ) -> Result<(), Refusal> {
        let mut spent = Duration::ZERO;
        for Change { key, value } in changes {
            let Some((format, value)) = Format::of(key.as_str()).zip(value.as_ref()) else { continue };
            if value.len() > format.max_bytes() {
                let channel = &self.channel;
                let limit = ByteSize(format.max_bytes());
                let message = format!(
                    "{channel} validates {format} of up to {limit}, and {key:?} has {} bytes",
                    value.len()
                );
                return Err(Refusal::new(ErrorCode::TooLarge, message));
            }
            if spent > MAX_TIME {
                let message =
                    format!("validating took over {MAX_TIME:?}; give {} fewer values at once", self.channel);
                return Err(Refusal::new(ErrorCode::TooLarge, message));
            }
            let checked = self.check_value(format, value);
            spent += checked.took;
            match checked.result {
                Some(result) => result.map_err(|fault| self.refusal(key, format, fault))?,
                None => if_unreadable(key)?,
            }
        }
        Ok(())
    }

    fn check_value(&self, format: Format, value: &Value) -> Checked {
        let is_small = value.len() <= SMALL_BYTES;
        let value = value.clone();
        let channel = self.channel.clone();
        let blobs = Arc::clone(&self.blobs);
        let check = move || {
            let started = Instant::now();
            let bytes = value.in_memory().cloned().or_else(|| blobs.read(&channel, value.blob()?));
            let result = bytes.map(|bytes| format.check(&bytes));
            Checked { result, took: started.elapsed() }
        };
        if is_small { check() } else { lane::run(check) }
    }

    fn refusal(&self, key: &Key, format: Format, fault: Fault) -> Refusal {
        let Fault { line, column, cause } = fault;
        // A parser's message may quote the value.
        let cause = if self.is_secret { String::new() } else { format!(": {cause}") };
        let message = format!("{key:?} is not valid {format} at line {line}, column {column}{cause}");
        Refusal {
            key: Some(key.clone()),
            line: line.try_into().ok(),
            column: column.try_into().ok(),
            ..Refusal::new(ErrorCode::InvalidValue, message)
        }
    }
}
