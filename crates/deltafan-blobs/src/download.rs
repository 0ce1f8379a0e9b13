//! Making one blob from its blocks. It decides what to ask for, and leaves the asking to its caller.

use std::io;
use std::sync::Arc;

use deltafan_core::pack::Want;
use deltafan_core::pack::block::{self, BlockName};
use deltafan_core::{BadPack, Value, ValueHash};

use crate::BlobStore;
use crate::file::BlobFile;

/// Why a blob could not be fetched. The bytes that have arrived are kept, unless they were wrong.
#[derive(Debug, thiserror::Error)]
pub enum FetchError {
    #[error("the server no longer has a blob of this version")]
    Gone,
    #[error("a blob does not come: {0}")]
    Unreachable(String),
    #[error("the server's blocks do not make the blob {0}")]
    Wrong(ValueHash),
    #[error("cannot store a large value: {0}")]
    Disk(#[from] io::Error),
}

/// How far a download has come.
#[derive(Debug)]
pub enum Progress {
    Done(Value),
    /// Ask for this block. The blob still lacks this many bytes.
    Ask(BlockName, u64),
}

/// One blob on its way into a store. It goes on from whatever the store has of it.
#[derive(Debug)]
pub struct Download {
    want: Want,
    file: Arc<BlobFile>,
    has_started_over: bool,
}

impl Download {
    /// Touches no file yet.
    pub fn new(store: &BlobStore, want: Want) -> Self {
        Self { file: store.file_for(want.blob.sha256), want, has_started_over: false }
    }

    /// What comes next. This may block.
    pub fn progress(&mut self) -> Result<Progress, FetchError> {
        loop {
            if let Some(value) = self.file.value() {
                return Ok(Progress::Done(value));
            }
            let base = self.want.base.as_ref().map(|(hash, _)| *hash);
            let offset = self.file.len();
            let name = BlockName { blob: self.want.blob.sha256, base, offset };
            if offset >= self.want.blob.bytes {
                self.start_over()?;
            } else if let Some(block) = self.want.block.take().filter(|_| offset == 0) {
                self.take(name, &block, true)?;
            } else {
                return Ok(Progress::Ask(name, self.want.blob.bytes - offset));
            }
        }
    }

    /// Takes the block that was asked for, or as much of it as came. This blocks.
    pub fn take(&mut self, name: BlockName, block: &[u8], is_whole: bool) -> Result<(), FetchError> {
        let base = self.want.base.as_ref().map(|(_, base)| base);
        let room = self.want.blob.bytes - name.offset;
        match self.file.append(name.offset, |mut out| block::read(block, base, room, &mut out))? {
            None | Some(Ok(())) => Ok(()),
            Some(Err(BadPack::Unwritten(error))) => Err(error.into()),
            Some(Err(BadPack::Malformed(_))) if !is_whole => Ok(()),
            Some(Err(_)) => self.start_over(),
        }
    }

    /// Begins again after the blob came out wrong. The cause may be the base, or bytes that were on the disk before,
    /// so the second try uses neither. There is no third.
    fn start_over(&mut self) -> Result<(), FetchError> {
        self.file.reset();
        self.want.base = None;
        self.want.block = None;
        if std::mem::replace(&mut self.has_started_over, true) {
            return Err(FetchError::Wrong(self.want.blob.sha256));
        }
        tracing::warn!(blob = %self.want.blob.sha256, "a blob came out wrong; fetching it whole");
        Ok(())
    }
}
