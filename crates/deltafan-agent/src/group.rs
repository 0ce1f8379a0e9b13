//! A *group* is one `--channel` with its overlays and its directory. It follows whichever channels the token's labels
//! name, and starts over when they name others.

use std::sync::Arc;

use deltafan_client::Client;
use deltafan_core::{ChannelName, ChannelPattern, Labels};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tracing::{Instrument, info, info_span, warn};

use crate::args::{ChannelArgs, OnDelete, Settings};
use crate::command::ShellLine;
use crate::disk::{Directory, Permissions, StateDirectory};
use crate::driver::{Driver, Service};
use crate::exec::Exec;
use crate::mirror::{self, HealthSettings};
use crate::names::Names;

/// What a group does with its channels.
enum Work {
    KeepFiles(Arc<Directory>),
    RunMessages { state: StateDirectory, command: ShellLine },
}

/// The two reasons for a group to stop following its present channels.
struct Signals {
    /// The whole agent stops.
    stop: CancellationToken,
    /// The agent stops, or the token's labels name other channels.
    leave: CancellationToken,
}

pub(crate) struct Group {
    settings: Arc<Settings>,
    args: ChannelArgs,
    work: Work,
    names: watch::Sender<Option<Names>>,
}

impl Group {
    /// Locks the group's directory against other agents.
    pub(crate) fn take(settings: &Arc<Settings>, args: &ChannelArgs) -> anyhow::Result<Self> {
        let work = match &args.exec {
            Some(line) => Work::RunMessages {
                state: StateDirectory::lock(StateDirectory::of_messages(&args.dir))?,
                command: ShellLine {
                    flag: "--exec",
                    line: line.clone(),
                    time_limit: settings.command_timeout,
                },
            },
            None => {
                let owner = settings.owner.unwrap_or_default();
                let permissions = Permissions::new(settings.file_mode, settings.modes.clone(), owner);
                Work::KeepFiles(Arc::new(Directory::take(&args.dir, permissions)?))
            }
        };
        Ok(Self { settings: Arc::clone(settings), args: args.clone(), work, names: watch::Sender::new(None) })
    }

    pub(crate) fn state(&self) -> &StateDirectory {
        match &self.work {
            Work::KeepFiles(directory) => directory.state(),
            Work::RunMessages { state, .. } => state,
        }
    }

    /// The `--channel` as it was given.
    pub(crate) fn pattern(&self) -> &ChannelPattern {
        &self.args.name
    }

    /// `None` while the token lacks a label that the `--channel` needs.
    pub(crate) fn names(&self) -> Option<Names> {
        self.names.borrow().clone()
    }

    fn directory(&self) -> Option<&Directory> {
        match &self.work {
            Work::KeepFiles(directory) => Some(directory),
            Work::RunMessages { .. } => None,
        }
    }

    pub(crate) fn keeps_files(&self) -> bool {
        self.directory().is_some()
    }

    /// Whether a service could start on what the directory holds.
    pub(crate) fn is_ready(&self) -> bool {
        self.directory().is_none_or(Directory::has_content)
    }

    /// Whether the directory holds something other than the applied versions, and the agent has yet to change that.
    pub(crate) fn is_outdated(&self) -> bool {
        self.directory().is_some_and(Directory::is_outdated)
    }

    /// Runs until `stop` is cancelled, or an error comes that trying again cannot mend.
    pub(crate) async fn follow(&self, client: &Client, stop: &CancellationToken) -> anyhow::Result<()> {
        let (_, no_labels) = watch::channel(Some(Labels::default()));
        // The labels are `None` until the client has read its token.
        let mut label_changes = if self.needs_labels() { client.labels() } else { no_labels };
        while !stop.is_cancelled() {
            let labels = label_changes.borrow_and_update().clone();
            let names = self.resolve(labels.as_ref());
            if let Some(labels) = labels.as_ref().filter(|_| self.needs_labels()) {
                self.adopt_labels(labels, names.as_ref())?;
            }
            self.names.send_replace(names.clone());

            let signals = Signals { stop: stop.clone(), leave: stop.child_token() };
            // This never ends, so that `run` can finish the update that is under way.
            let leave_when_renamed = async {
                let is_renamed = |new: &Option<Labels>| {
                    new.is_some() != labels.is_some() || self.resolve(new.as_ref()) != names
                };
                if label_changes.wait_for(is_renamed).await.is_ok() {
                    signals.leave.cancel();
                }
                std::future::pending().await
            };
            tokio::select! {
                result = self.run(names.as_ref(), client, &signals) => result?,
                () = leave_when_renamed => {}
            }
        }
        Ok(())
    }

    /// Logs which channels the labels name, and notes that the edge has left any other message channel.
    fn adopt_labels(&self, labels: &Labels, names: Option<&Names>) -> anyhow::Result<()> {
        let edge = &self.settings.edge;
        for pattern in self.args.patterns().filter(|pattern| pattern.channel_for(edge, labels).is_none()) {
            warn!(
                "the token's labels name no channel {pattern}; set them with `deltafan edges label {edge}`"
            );
        }
        if let Some(names) = names {
            info!("following {}", names.all().map(ChannelName::as_str).collect::<Vec<_>>().join(", "));
        }
        if let Work::RunMessages { state, .. } = &self.work {
            state.leave_channels(names.map(|names| &names.base))?;
        }
        Ok(())
    }

    async fn run(&self, names: Option<&Names>, client: &Client, signals: &Signals) -> anyhow::Result<()> {
        let Some(names) = names else {
            signals.leave.cancelled().await;
            return Ok(());
        };
        let work = async {
            match &self.work {
                Work::KeepFiles(directory) => {
                    let service = self.service(names, signals);
                    let driver =
                        Driver::open(client, Arc::clone(directory), service, self.mirror_settings(names));
                    driver.await?.run(&signals.leave).await
                }
                Work::RunMessages { state, command } => {
                    let channel = names.base.clone();
                    let directory =
                        if self.needs_labels() { state.for_channel(&channel) } else { state.path().into() };
                    let mut options = self.args.messages;
                    options.has_returned = state.has_left(&channel);
                    let messages = client.messages_with(channel.clone(), directory, options)?;
                    let exec = Exec {
                        channel,
                        command: command.clone(),
                        batch: self.args.exec_batch,
                        stop: signals.stop.clone(),
                    };
                    exec.run(messages, &signals.leave).await
                }
            }
        };
        work.instrument(info_span!("channel", name = %names.base)).await
    }

    fn service(&self, names: &Names, signals: &Signals) -> Service {
        let command = |flag: &'static str, line: &Option<String>| {
            line.clone().map(|line| ShellLine { flag, line, time_limit: self.settings.command_timeout })
        };
        Service {
            channel: names.base.clone(),
            check: command("--check", &self.args.check),
            reload: command("--reload", &self.args.reload),
            health: command("--health", &self.args.health),
            stop: signals.stop.clone(),
        }
    }

    fn mirror_settings(&self, names: &Names) -> mirror::Settings {
        let health = HealthSettings {
            interval: self.settings.health_interval,
            most_failures: self.settings.health_failures.get(),
            watch_for: self.settings.health_for,
        };
        mirror::Settings {
            channels: names.all().cloned().collect(),
            has_overlays: !self.args.overlays.is_empty(),
            has_check: self.args.check.is_some(),
            has_reload: self.args.reload.is_some(),
            health: self.args.health.is_some().then_some(health),
            keeps_files_of_deleted_channels: self.settings.on_delete == OnDelete::Keep,
            is_once: self.settings.once,
        }
    }

    fn needs_labels(&self) -> bool {
        self.args.patterns().any(|pattern| pattern.label_names().next().is_some())
    }

    fn resolve(&self, labels: Option<&Labels>) -> Option<Names> {
        let labels = labels?;
        let name_of = |pattern: &ChannelPattern| pattern.channel_for(&self.settings.edge, labels);
        let base = name_of(&self.args.name)?;
        let mut overlays = Vec::new();
        for name in self.args.overlays.iter().filter_map(name_of).filter(|name| *name != base) {
            // Two patterns may name one channel, which then takes the higher of their places.
            overlays.retain(|earlier| *earlier != name);
            overlays.push(name);
        }
        Some(Names { base, overlays })
    }
}
