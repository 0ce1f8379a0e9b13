//! The service behind a directory, as the agent knows it: its files and its three commands.

use std::ffi::OsStr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{anyhow, bail};
use deltafan_core::{ChannelName, Manifest, Version};
use tokio_util::sync::CancellationToken;
use tracing::warn;

use super::args::{Args, ChannelArgs};
use super::directory::Directory;
use super::reloads::Reloads;
use super::shell::{Failure, ShellLine};
use super::tree::Reading;

pub(super) struct Service {
    pub(super) directory: Arc<Directory>,
    pub(super) channel: ChannelName,
    check: Option<ShellLine>,
    reload: Option<ShellLine>,
    health: Option<ShellLine>,
    health_interval: Duration,
    stop: CancellationToken,
}

impl Service {
    pub(super) fn new(
        args: &Args,
        channel: &ChannelArgs,
        directory: Directory,
        stop: CancellationToken,
    ) -> Self {
        let command = |flag, line: &Option<String>| {
            line.clone().map(|line| ShellLine { flag, line, time_limit: args.command_timeout })
        };
        Self {
            directory: Arc::new(directory),
            channel: channel.name.clone(),
            check: command("--check", &channel.check),
            reload: command("--reload", &channel.reload),
            health: command("--health", &channel.health),
            health_interval: args.health_interval,
            stop,
        }
    }

    /// Runs `work` off the runtime's threads.
    pub(super) async fn on_disk<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Directory) -> anyhow::Result<T> + Send + 'static,
    ) -> anyhow::Result<T> {
        let directory = Arc::clone(&self.directory);
        tokio::task::spawn_blocking(move || work(&directory)).await?
    }

    pub(super) async fn read(&self, expected: &Manifest, reading: Reading) -> anyhow::Result<Manifest> {
        let expected = expected.clone();
        self.on_disk(move |directory| Ok(directory.read(&expected, reading))).await
    }

    pub(super) async fn restore(&self, content: &Manifest) -> anyhow::Result<bool> {
        let content = content.clone();
        self.on_disk(move |directory| directory.restore(&content)).await
    }

    pub(super) async fn check(&self, version: Version, content: &Manifest) -> anyhow::Result<()> {
        let Some(check) = &self.check else { return Ok(()) };
        let content = content.clone();
        let staged = self.on_disk(move |directory| directory.stage_for_check(&content)).await?;
        // The path differs from edge to edge, and would keep equal reasons from being grouped.
        let outcome = self.run(check, &staged, version).await;
        outcome.map_err(|reason| {
            anyhow!(reason.to_string().replace(&*staged.to_string_lossy(), "$DELTAFAN_DIR"))
        })
    }

    pub(super) async fn reload(&self, version: Version) -> anyhow::Result<()> {
        let Some(reload) = &self.reload else { return Ok(()) };
        let begin = move |Directory { state, .. }: &Directory| {
            let reloads = Reloads::read(state)?;
            if let Some(version) = reloads.given_up() {
                bail!("--reload is not run, since it was interrupted twice for version {version}");
            }
            // A full disk must not keep the service from loading the last good content.
            Ok(reloads.begin(version, state).ok())
        };
        let flag = self.on_disk(begin).await?;
        let outcome = self.run(reload, self.directory.path(), version).await;
        let is_interrupted = match &outcome {
            Err(failure) => failure.is_of_a_shutdown(&self.stop).await,
            Ok(()) => false,
        };
        flag.iter().filter(|_| !is_interrupted).try_for_each(|flag| self.directory.state.lower_flag(flag))?;
        Ok(outcome?)
    }

    /// Refuses a version whose reloads were given up, unless this `is_retry`. Any other version starts afresh.
    pub(super) async fn check_reloads(&self, version: Version, is_retry: bool) -> anyhow::Result<()> {
        self.on_disk(move |Directory { state, .. }| {
            let reloads = Reloads::read(state)?;
            if reloads.given_up() == Some(version) && !is_retry {
                bail!("unknown: --reload was begun twice and its end never seen, as if it had rebooted the machine");
            }
            Ok(reloads.clear(Some(version).filter(|_| !is_retry), state)?)
        })
        .await
    }

    /// Has the service load the last good content again, if it may have loaded another. After a
    /// failure the directory stays unsettled, so the next update or start reloads.
    pub(super) async fn settle(&self, version: Version) {
        if self.directory.is_unsettled()
            && let Err(error) = self.reload(version).await.and_then(|()| Ok(self.directory.settle()?))
        {
            warn!(reason = ?error.to_string(), "the service did not load the last good content");
        }
    }

    /// The pause before each run of `--health`, if there is one to run.
    pub(super) fn health_interval(&self) -> Option<Duration> {
        self.health.as_ref().map(|_| self.health_interval)
    }

    pub(super) async fn health(&self, version: Version) -> anyhow::Result<()> {
        let Some(health) = &self.health else { return Ok(()) };
        Ok(self.run(health, self.directory.path(), version).await?)
    }

    async fn run(&self, command: &ShellLine, directory: &Path, version: Version) -> Result<(), Failure> {
        let version = version.to_string();
        let variables = [
            ("DELTAFAN_DIR", directory.as_os_str()),
            ("DELTAFAN_CHANNEL", OsStr::new(self.channel.as_str())),
            ("DELTAFAN_VERSION", OsStr::new(&version)),
        ];
        command.run(&variables, b"").await.map(drop)
    }
}
