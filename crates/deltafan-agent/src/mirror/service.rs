//! The service behind a directory, as the agent knows it: its files and its three commands.

use std::ffi::OsStr;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, bail};
use deltafan_core::ValueHash;
use tokio_util::sync::CancellationToken;
use tracing::warn;

use super::health::Streak;
use super::layers::Stack;
use super::reloads::Reloads;
use crate::args::{ChannelArgs, Settings};
use crate::disk::{Difference, Directory, Files, Reading};
use crate::group::Names;
use crate::shell::{Failure, ShellLine};

/// Flag: the fingerprint of the layers that the directory holds. Their local copies are saved one by one, and their
/// names may change, so the copies alone could make up a mixture that was never checked.
const MERGED_PREFIX: &str = "merged.";
/// Flag: an applied version that was rolled back. The directory has the rollback's files, which are not acked yet.
const UNDONE_PREFIX: &str = "undone.";

/// A failure that the service has seen nothing of.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(super) struct FailedCheck(String);

/// The service is unwell, and the update is not to blame: it changes no file, or it is a rollback.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(super) struct Unwell(pub(super) String);

pub(crate) struct Service {
    directory: Arc<Directory>,
    names: Names,
    has_overlays: bool,
    check: Option<ShellLine>,
    reload: Option<ShellLine>,
    health: Option<(ShellLine, Streak)>,
    stop: CancellationToken,
}

impl Service {
    pub(crate) fn new(
        settings: &Settings,
        args: &ChannelArgs,
        (names, directory): (Names, Arc<Directory>),
        stop: CancellationToken,
    ) -> Self {
        let command = |flag, line: &Option<String>| {
            line.clone().map(|line| ShellLine { flag, line, time_limit: settings.command_timeout })
        };
        let streak = Streak::new(settings.health_interval, settings.health_failures.get());
        Self {
            directory,
            names,
            has_overlays: !args.overlays.is_empty(),
            check: command("--check", &args.check),
            reload: command("--reload", &args.reload),
            health: command("--health", &args.health).map(|line| (line, streak)),
            stop,
        }
    }

    pub(super) fn directory(&self) -> &Directory {
        &self.directory
    }

    /// Runs `work` off the runtime's threads.
    pub(super) async fn on_disk<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Directory) -> anyhow::Result<T> + Send + 'static,
    ) -> anyhow::Result<T> {
        let directory = Arc::clone(&self.directory);
        tokio::task::spawn_blocking(move || work(&directory)).await?
    }

    pub(super) async fn compare(
        &self,
        stack: &Stack,
        reading: Reading,
    ) -> anyhow::Result<(Arc<Files>, Difference)> {
        let contents = stack.contents();
        self.on_disk(move |directory| {
            let files = Files::merge(&contents)?;
            let difference = directory.compare(&files, reading);
            Ok((Arc::new(files), difference))
        })
        .await
    }

    /// Whether `stack` is what was last committed to the directory.
    pub(super) fn holds(&self, stack: &Stack) -> bool {
        let flags = self.directory.state().flags().unwrap_or_default();
        stack.has_base()
            && self.undone_layers(stack).is_empty()
            && flags.into_iter().filter(|flag| flag.starts_with(MERGED_PREFIX)).eq(self.flag_of(stack))
    }

    /// Must precede the saving of the layers' local copies.
    pub(super) async fn note_held(&self, stack: &Stack) -> anyhow::Result<()> {
        let own = self.flag_of(stack);
        self.on_disk(move |directory| {
            let state = directory.state();
            let is_other = |flag: &String| flag.starts_with(MERGED_PREFIX) && Some(flag) != own.as_ref();
            let note = || {
                own.iter().try_for_each(|flag| state.raise_flag(flag))?;
                state.flags()?.into_iter().filter(is_other).try_for_each(|flag| state.lower_flag(&flag))
            };
            note().with_context(|| format!("cannot write in {}", state.path().display()))
        })
        .await
    }

    /// Notes that the files of `rollback` stay without an ack, so that nothing restores what it undid of `applied`.
    pub(super) async fn note_undone(&self, applied: &Stack, rollback: &Stack) -> anyhow::Result<()> {
        let places = applied.differing_from(rollback);
        let flags: Vec<_> = places.into_iter().filter_map(|place| self.undone_flag(applied, place)).collect();
        self.on_disk(move |directory| {
            Ok(flags.iter().try_for_each(|flag| directory.state().raise_flag(flag))?)
        })
        .await
    }

    /// Call it once the local copies no longer have those versions.
    pub(super) async fn forget_undone(&self) {
        let lower = |directory: &Directory| {
            let state = directory.state();
            let mut flags = state.flags()?.into_iter().filter(|flag| flag.starts_with(UNDONE_PREFIX));
            Ok(flags.try_for_each(|flag| state.lower_flag(&flag))?)
        };
        self.on_disk(lower).await.unwrap_or_else(|error| warn!("{error:#}"));
    }

    /// The places of the layers whose versions in `stack` were rolled back.
    pub(super) fn undone_layers(&self, stack: &Stack) -> Vec<usize> {
        let is_raised = |flag: String| self.directory.state().has_flag(&flag);
        let places = 0..self.names.all().count();
        places.filter(|place| self.undone_flag(stack, *place).is_some_and(is_raised)).collect()
    }

    fn undone_flag(&self, stack: &Stack, place: usize) -> Option<String> {
        let channel = ValueHash::of(self.names.all().nth(place)?.as_str());
        let applied = stack.get(place)?;
        Some(format!("{UNDONE_PREFIX}{channel}.{}.{}", applied.version, applied.content.digest()))
    }

    fn flag_of(&self, stack: &Stack) -> Option<String> {
        self.has_overlays.then(|| format!("{MERGED_PREFIX}{}", stack.fingerprint()))
    }

    /// Makes the directory equal to `stack`, with no check. Gives whether it had to change.
    pub(super) async fn restore(&self, stack: &Stack) -> anyhow::Result<bool> {
        let contents = stack.contents();
        let restored = self.on_disk(move |directory| directory.restore(&Files::merge(&contents)?)).await;
        restored.context("cannot restore the last good content")
    }

    pub(super) async fn check(&self, stack: &Stack, files: Arc<Files>) -> anyhow::Result<()> {
        let Some(check) = &self.check else { return Ok(()) };
        let staged = self.on_disk(move |directory| directory.stage_for_check(&files)).await?;
        // The path differs from edge to edge, and would keep equal reasons from being grouped.
        let outcome = self.run(check, &staged, stack).await;
        outcome.map_err(|reason| {
            FailedCheck(reason.to_string().replace(&*staged.to_string_lossy(), "$DELTAFAN_DIR")).into()
        })
    }

    pub(super) async fn reload(&self, stack: &Stack) -> anyhow::Result<()> {
        let (Some(reload), version) = (&self.reload, stack.version_sum()) else { return Ok(()) };
        let begin = move |directory: &Directory| {
            let reloads = Reloads::read(directory.state())?;
            if let Some(version) = reloads.given_up() {
                bail!("--reload is not run, since it was interrupted twice for version {version}");
            }
            // A full disk must not keep the service from loading the last good content.
            Ok(reloads.begin(version, directory.state()).ok())
        };
        let flag = self.on_disk(begin).await?;
        let outcome = self.run(reload, self.directory.path(), stack).await;
        let is_interrupted = match &outcome {
            Err(failure) => failure.is_of_a_shutdown(&self.stop).await,
            Ok(()) => false,
        };
        flag.iter()
            .filter(|_| !is_interrupted)
            .try_for_each(|flag| self.directory.state().lower_flag(flag))?;
        Ok(outcome?)
    }

    /// Refuses versions whose reloads were given up, unless this `is_retry`. Any others start afresh.
    pub(super) async fn check_reloads(&self, stack: &Stack, is_retry: bool) -> anyhow::Result<()> {
        let version = stack.version_sum();
        self.on_disk(move |directory| {
            let reloads = Reloads::read(directory.state())?;
            if reloads.given_up() == Some(version) && !is_retry {
                bail!("unknown: --reload was begun twice and its end never seen, as if it had rebooted the machine");
            }
            Ok(reloads.clear(Some(version).filter(|_| !is_retry), directory.state())?)
        })
        .await
    }

    /// Has the service load the last good content again, if it may have loaded another. After a
    /// failure the directory stays unsettled, so the next update or start reloads.
    pub(super) async fn settle(&self, stack: &Stack) {
        if self.directory.is_unsettled()
            && let Err(error) = self.reload(stack).await.and_then(|()| Ok(self.directory.settle()?))
        {
            warn!(reason = ?error.to_string(), "the service did not load the last good content");
        }
    }

    /// `None` without `--health`.
    pub(super) fn new_streak(&self) -> Option<Streak> {
        self.health.as_ref().map(|(_, streak)| *streak)
    }

    pub(super) async fn health(&self, stack: &Stack) -> anyhow::Result<()> {
        let Some((health, _)) = &self.health else { return Ok(()) };
        Ok(self.run(health, self.directory.path(), stack).await?)
    }

    /// Runs `--health` until it passes, or has failed too often.
    pub(super) async fn judge_health(&self, stack: &Stack) -> anyhow::Result<()> {
        let Some(mut streak) = self.new_streak() else { return Ok(()) };
        loop {
            tokio::time::sleep(streak.pause()).await;
            if let Some(verdict) = streak.note(self.health(stack).await) {
                return verdict;
            }
        }
    }

    /// Whether the service has loaded the directory's files, and is well. It has been given nothing new, so the first run
    /// of `--health` does not wait.
    pub(super) async fn vouch_for(&self, stack: &Stack) -> Result<(), Unwell> {
        if self.directory.is_unsettled() {
            return Err(Unwell(
                "--reload failed for these files, so the service may be running others".into(),
            ));
        }
        if self.health(stack).await.is_ok() {
            return Ok(());
        }
        self.judge_health(stack).await.map_err(|error| Unwell(error.to_string()))
    }

    async fn run(&self, command: &ShellLine, directory: &Path, stack: &Stack) -> Result<(), Failure> {
        let (version, fingerprint) = (stack.base_version().to_string(), stack.fingerprint().to_string());
        let variables = [
            ("DELTAFAN_DIR", directory.as_os_str()),
            ("DELTAFAN_CHANNEL", OsStr::new(self.names.base.as_str())),
            ("DELTAFAN_VERSION", OsStr::new(&version)),
            ("DELTAFAN_FINGERPRINT", OsStr::new(&fingerprint)),
        ];
        command.run(&variables, b"").await.map(drop)
    }
}
