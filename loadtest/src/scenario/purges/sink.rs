//! The far end of a purge: the agent's command copies its input to a named pipe, which is read here.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use rustix::fs::{CWD, Mode, mkfifoat};
use tokio::io::{AsyncBufReadExt, BufReader, Lines};
use tokio::net::unix::pipe::{OpenOptions, Receiver};

use crate::clock::Moment;

pub(super) struct Ran {
    pub(super) path: String,
    pub(super) at: Moment,
}

pub(super) struct Sink {
    pipe: PathBuf,
    lines: Lines<BufReader<Receiver>>,
}

impl Sink {
    pub(super) fn create(pipe: PathBuf) -> Result<Self> {
        mkfifoat(CWD, &pipe, Mode::RUSR | Mode::WUSR)?;
        // Open for writing too, or the end of each command would read as the end of the pipe.
        let receiver = OpenOptions::new().read_write(true).open_receiver(&pipe)?;
        Ok(Self { pipe, lines: BufReader::new(receiver).lines() })
    }

    pub(super) fn command(&self) -> String {
        format!("exec cat >'{}'", self.pipe.to_string_lossy().replace('\'', r"'\''"))
    }

    /// The next `count` purges, or fewer if none has come for `patience`.
    pub(super) async fn take(&mut self, count: usize, patience: Duration) -> Result<Vec<Ran>> {
        let mut ran = Vec::new();
        while ran.len() < count
            && let Ok(line) = tokio::time::timeout(patience, self.lines.next_line()).await
            && let Some(path) = line?
        {
            ran.push(Ran { path, at: Moment::now() });
        }
        Ok(ran)
    }
}
