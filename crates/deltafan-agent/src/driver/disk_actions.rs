//! Performs the mirror's [`DiskAction`]s on a real directory.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, bail};
use deltafan_core::ChannelName;

use super::stored;
use crate::disk::{Difference, Directory, Files, Reading};
use crate::mirror::{Comparison, DiskAction, Reply, Stack};

pub(super) struct Disk {
    directory: Arc<Directory>,
    channels: Vec<ChannelName>,
    /// The result of the last [`DiskAction::Compare`], which the check, the stage and the switch work on.
    compared: Option<Arc<Compared>>,
    /// The paths that the last [`DiskAction::Stage`] has prepared.
    staged: Vec<PathBuf>,
}

struct Compared {
    files: Files,
    difference: Difference,
}

impl Disk {
    pub(super) fn new(directory: Arc<Directory>, channels: Vec<ChannelName>) -> Self {
        Self { directory, channels, compared: None, staged: Vec::new() }
    }

    pub(super) fn directory(&self) -> &Directory {
        &self.directory
    }

    /// Runs `work` off the runtime's threads.
    pub(super) async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Directory) -> anyhow::Result<T> + Send + 'static,
    ) -> anyhow::Result<T> {
        let directory = Arc::clone(&self.directory);
        tokio::task::spawn_blocking(move || work(&directory)).await?
    }

    pub(super) async fn perform(&mut self, action: DiskAction) -> anyhow::Result<Reply> {
        match action {
            DiskAction::RefuseIfReplaced(stack) => {
                self.blocking(move |directory| directory.refuse_if_replaced(&files_of(&stack)?)).await?;
            }
            DiskAction::Compare(stack) => return self.compare(stack).await.map(Reply::Compared),
            DiskAction::Verify(stack) => self.verify(stack, Reading::WhatChanged).await?,
            DiskAction::VerifyEveryByte(stack) => self.verify(stack, Reading::Everything).await?,
            DiskAction::Stage { final_flag } => {
                let compared = self.last_compared()?;
                let stage = move |directory: &Directory| {
                    directory.stage(&compared.files, &compared.difference, final_flag.as_deref())
                };
                self.staged = self.blocking(stage).await?;
            }
            DiskAction::Switch => {
                let compared = self.last_compared()?;
                let paths = std::mem::take(&mut self.staged);
                self.blocking(move |directory| directory.switch_to(&compared.files, &paths)).await?;
            }
            DiskAction::Commit => self.blocking(Directory::commit).await?,
            DiskAction::Undo => self.blocking(Directory::undo).await?,
            DiskAction::DropChecked => self.blocking(Directory::drop_checked).await?,
            DiskAction::RaiseFlag(flag) => {
                self.blocking(move |directory| directory.state().raise_flag(&flag)).await?;
            }
            // Lowering syncs nothing, so it is quicker than a change of threads.
            DiskAction::LowerFlag(flag) => self.directory.state().lower_flag(&flag)?,
            DiskAction::SaveWatch(steps) => {
                let channels = self.channels.clone();
                self.blocking(move |directory| stored::save_watch(directory.state(), channels, steps))
                    .await?;
            }
        }
        Ok(Reply::Done)
    }

    async fn compare(&mut self, stack: Stack) -> anyhow::Result<Comparison> {
        let compared = self.blocking(move |directory| {
            let files = files_of(&stack)?;
            let difference = directory.compare(&files, Reading::WhatChanged);
            Ok(Compared { files, difference })
        });
        let compared = compared.await?;
        let comparison = Comparison {
            is_equal: compared.difference.example().is_none(),
            is_directory_empty: compared.difference.is_all_missing(),
        };
        self.compared = Some(Arc::new(compared));
        Ok(comparison)
    }

    async fn verify(&self, stack: Stack, reading: Reading) -> anyhow::Result<()> {
        self.blocking(move |directory| match directory.compare(&files_of(&stack)?, reading).example() {
            Some(path) => bail!("{}", path.display()),
            None => Ok(()),
        })
        .await
    }

    /// Makes a copy of the files that were last compared, and gives its path.
    pub(super) async fn copy_for_check(&self) -> anyhow::Result<PathBuf> {
        let compared = self.last_compared()?;
        self.blocking(move |directory| directory.stage_for_check(&compared.files)).await
    }

    fn last_compared(&self) -> anyhow::Result<Arc<Compared>> {
        self.compared.clone().context("the directory was not compared before it was to be changed")
    }

    /// Frees the compared content, which would otherwise keep its large values on the disk while the agent is idle.
    pub(super) fn forget_comparison(&mut self) {
        self.compared = None;
        self.staged = Vec::new();
    }
}

fn files_of(stack: &Stack) -> anyhow::Result<Files> {
    Files::merge(&stack.contents())
}
