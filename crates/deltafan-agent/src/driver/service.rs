//! The service behind a directory, which the agent knows only by its three commands.

use std::ffi::OsStr;
use std::path::Path;

use deltafan_core::ChannelName;
use tokio_util::sync::CancellationToken;

use crate::command::ShellLine;
use crate::mirror::{Command, Failure, FailureKind, LayerId, Reply, Stack};

pub(crate) struct Service {
    /// The `--channel`.
    pub(crate) channel: ChannelName,
    pub(crate) check: Option<ShellLine>,
    pub(crate) reload: Option<ShellLine>,
    pub(crate) health: Option<ShellLine>,
    /// Cancelled when the whole agent stops.
    pub(crate) stop: CancellationToken,
}

impl Service {
    /// Runs a command on `directory`, which holds the files of `stack`.
    pub(super) async fn run(&self, command: Command, directory: &Path, stack: &Stack) -> Reply {
        let line = match command {
            Command::Check => &self.check,
            Command::Reload => &self.reload,
            Command::Health => &self.health,
        };
        let Some(line) = line else { return Reply::Done };
        let version = stack.version(LayerId::BASE).to_string();
        let fingerprint = stack.fingerprint().to_string();
        let variables = [
            ("DELTAFAN_DIR", directory.as_os_str()),
            ("DELTAFAN_CHANNEL", OsStr::new(self.channel.as_str())),
            ("DELTAFAN_VERSION", OsStr::new(&version)),
            ("DELTAFAN_FINGERPRINT", OsStr::new(&fingerprint)),
        ];
        let Err(failure) = line.run(&variables, b"").await else { return Reply::Done };
        Reply::Failed(match command {
            // The path of the copy differs from edge to edge, and would keep the center from grouping equal reasons.
            Command::Check => {
                let reason = failure.reason.replace(&*directory.to_string_lossy(), "$DELTAFAN_DIR");
                Failure::new(FailureKind::Check, reason)
            }
            Command::Reload if failure.is_caused_by_shutdown(&self.stop).await => {
                Failure::new(FailureKind::Interrupted, failure.reason)
            }
            Command::Reload | Command::Health => Failure::new(FailureKind::Other, failure.reason),
        })
    }
}
