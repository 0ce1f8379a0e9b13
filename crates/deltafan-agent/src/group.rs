//! One `--channel` with its overlays and its directory, under whichever names the token's labels give them.

use std::sync::Arc;

use deltafan_client::Client;
use deltafan_core::{ChannelName, ChannelPattern, Labels};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tracing::{Instrument, info, warn};

use crate::args::{ChannelArgs, Settings};
use crate::disk::{Directory, Permissions, StateDirectory};
use crate::exec::Exec;
use crate::mirror::{Mirror, Service};
use crate::shell::ShellLine;

/// What the agent holds on disk for a group.
enum Holding {
    Files(Arc<Directory>),
    Messages(StateDirectory, ShellLine),
}

/// The channels that a group follows.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Names {
    pub(crate) base: ChannelName,
    /// Those whose labels the token has.
    pub(crate) overlays: Vec<ChannelName>,
}

impl Names {
    pub(crate) fn all(&self) -> impl Iterator<Item = &ChannelName> {
        [&self.base].into_iter().chain(&self.overlays)
    }
}

pub(crate) struct Group {
    settings: Arc<Settings>,
    args: ChannelArgs,
    holding: Holding,
    names: watch::Sender<Option<Names>>,
}

impl Group {
    pub(crate) fn take(settings: &Arc<Settings>, args: &ChannelArgs) -> anyhow::Result<Self> {
        let holding = match &args.exec {
            Some(line) => {
                let command =
                    ShellLine { flag: "--exec", line: line.clone(), time_limit: settings.command_timeout };
                Holding::Messages(StateDirectory::lock(StateDirectory::of_messages(&args.dir))?, command)
            }
            None => {
                let permissions = Permissions::new(
                    settings.file_mode,
                    settings.modes.clone(),
                    settings.owner.unwrap_or_default(),
                );
                Holding::Files(Arc::new(Directory::take(&args.dir, permissions)?))
            }
        };
        Ok(Self {
            settings: Arc::clone(settings),
            args: args.clone(),
            holding,
            names: watch::Sender::new(None),
        })
    }

    pub(crate) fn state(&self) -> &StateDirectory {
        match &self.holding {
            Holding::Files(directory) => directory.state(),
            Holding::Messages(state, _) => state,
        }
    }

    /// The `--channel` as it was given.
    pub(crate) fn pattern(&self) -> &ChannelPattern {
        &self.args.name
    }

    /// `None` while the token lacks a label that names the `--channel`.
    pub(crate) fn names(&self) -> Option<Names> {
        self.names.borrow().clone()
    }

    pub(crate) fn keeps_files(&self) -> bool {
        matches!(self.holding, Holding::Files(_))
    }

    /// Whether a service could start on what the directory holds.
    pub(crate) fn is_ready(&self) -> bool {
        !matches!(&self.holding, Holding::Files(directory) if !directory.has_content())
    }

    /// Whether the directory holds something other than the applied versions, and the agent has yet to change that.
    pub(crate) fn is_outdated(&self) -> bool {
        matches!(&self.holding, Holding::Files(directory) if directory.is_outdated())
    }

    /// Ends only with `stop`, or an error.
    pub(crate) async fn follow(&self, client: &Client, stop: &CancellationToken) -> anyhow::Result<()> {
        let needs_labels = self.needs_labels();
        let mut labels =
            if needs_labels { client.labels() } else { watch::channel(Some(Labels::default())).1 };
        while !stop.is_cancelled() {
            let now = labels.borrow_and_update().clone();
            let (names, leave) = (self.resolve(now.as_ref()), stop.child_token());
            for pattern in
                self.patterns().filter(|it| now.as_ref().is_some_and(|now| self.name_of(it, now).is_none()))
            {
                warn!(
                    "the token's labels name no channel {pattern}; set them with `deltafan edges label {}`",
                    self.settings.edge
                );
            }
            if let Some(names) = names.as_ref().filter(|_| needs_labels) {
                info!("following {}", names.all().map(ChannelName::as_str).collect::<Vec<_>>().join(", "));
            }
            if let Holding::Messages(state, _) = &self.holding
                && needs_labels
                && now.is_some()
            {
                state.leave_channels(names.as_ref().map(|names| &names.base))?;
            }
            self.names.send_replace(names.clone());
            let renamed = async {
                let is_new = |labels: &Option<Labels>| {
                    labels.is_some() != now.is_some() || self.resolve(labels.as_ref()) != names
                };
                if labels.wait_for(is_new).await.is_ok() {
                    leave.cancel();
                }
                std::future::pending().await
            };
            tokio::select! {
                outcome = self.run(names.as_ref(), client, (&leave, stop)) => outcome?,
                () = renamed => {}
            }
        }
        Ok(())
    }

    async fn run(
        &self,
        names: Option<&Names>,
        client: &Client,
        (leave, stop): (&CancellationToken, &CancellationToken),
    ) -> anyhow::Result<()> {
        let Some(names) = names else {
            leave.cancelled().await;
            return Ok(());
        };
        let (channel, span) = (names.base.clone(), tracing::info_span!("channel", name = %names.base));
        match &self.holding {
            Holding::Messages(state, command) => {
                let directory =
                    if self.needs_labels() { state.for_channel(&channel) } else { state.path().into() };
                let mut options = self.args.messages;
                options.has_returned = state.has_left(&channel);
                let messages = span.in_scope(|| client.messages_with(channel.clone(), directory, options))?;
                let exec = Exec {
                    channel,
                    command: command.clone(),
                    batch: self.args.exec_batch,
                    stop: stop.clone(),
                };
                exec.run(messages, leave).instrument(span).await
            }
            Holding::Files(directory) => {
                let service = Service::new(
                    &self.settings,
                    &self.args,
                    (names.clone(), Arc::clone(directory)),
                    stop.clone(),
                );
                let mirror =
                    async { Mirror::start(client, service, names, &self.settings).await?.run(leave).await };
                mirror.instrument(span).await
            }
        }
    }

    fn needs_labels(&self) -> bool {
        self.patterns().any(|pattern| pattern.label_names().next().is_some())
    }

    fn patterns(&self) -> impl Iterator<Item = &ChannelPattern> {
        [&self.args.name].into_iter().chain(&self.args.overlays)
    }

    fn name_of(&self, pattern: &ChannelPattern, labels: &Labels) -> Option<ChannelName> {
        pattern.channel_for(&self.settings.edge, labels)
    }

    fn resolve(&self, labels: Option<&Labels>) -> Option<Names> {
        let (base, mut overlays) = (self.name_of(&self.args.name, labels?)?, Vec::new());
        for name in
            self.args.overlays.iter().filter_map(|it| self.name_of(it, labels?)).filter(|it| *it != base)
        {
            // Two labels may name one channel.
            overlays.retain(|earlier| *earlier != name);
            overlays.push(name);
        }
        Some(Names { base, overlays })
    }
}
