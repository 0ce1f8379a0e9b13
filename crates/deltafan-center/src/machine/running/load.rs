//! Rebuilding the center from the store's rows.

use std::collections::BTreeMap;
use std::sync::Arc;

use deltafan_core::SigningKey;

use crate::machine::center::Center;
use crate::machine::channel::Channel;
use crate::machine::channels::Channels;
use crate::machine::context::Context;
use crate::machine::counting::ledger::{LedgerLoader, Start};
use crate::machine::delivering::feed::Packer;
use crate::machine::delivering::relays::Relays;
use crate::machine::publishing::blob_access::BlobAccess;
use crate::machine::publishing::log::LogLoader;
use crate::machine::publishing::restore::Listening;
use crate::machine::publishing::signer::Signer;
use crate::machine::running::settings::Settings;
use crate::machine::running::time::Now;
use crate::rows::{self, LoadError};
use crate::store::{Row, Scan, Table};

/// What the present scan reads.
enum Stage {
    Start,
    Restore,
    Relays,
    Logs,
}

/// Makes a [`Center`]: give [`Loader::add`] every row of each [`Loader::next_scan`], in order.
pub struct Loader {
    context: Context,
    logs: LogLoader,
    stage: Stage,
}

impl Loader {
    /// `signing_keys` are the active ones, oldest first.
    pub fn new(settings: Settings, signing_keys: Vec<SigningKey>, now: Now) -> Self {
        let context = Context::new(settings, Signer::new(signing_keys), Relays::default(), now);
        Self { context, logs: LogLoader::new(), stage: Stage::Start }
    }

    /// Gives the center its blobs. Without them it keeps its packs in memory, and can read no blob.
    pub fn with_blobs(mut self, blobs: Arc<dyn BlobAccess>) -> Self {
        self.context.packer = Packer::new(Arc::clone(&blobs));
        self.context.blobs = blobs;
        self
    }

    /// Ends the present scan, and gives the next. After `None`, call [`Loader::finish`].
    pub fn next_scan(&mut self) -> Result<Option<Scan>, LoadError> {
        match self.stage {
            Stage::Start => {
                self.stage = Stage::Restore;
                Ok(Some(Scan::table(Table::Restore)))
            }
            Stage::Restore => {
                self.stage = Stage::Relays;
                Ok(Some(Scan::table(Table::Relays)))
            }
            Stage::Relays | Stage::Logs => {
                self.stage = Stage::Logs;
                self.logs.next_scan()
            }
        }
    }

    /// Takes the next row of the present scan.
    pub fn add(&mut self, row: Row) -> Result<(), LoadError> {
        match self.stage {
            Stage::Restore => {
                let mark = rows::decode(&row.value);
                self.context.restore =
                    mark.map_err(|fault| LoadError::new(Table::Restore, &row.scope, &fault))?;
                Ok(())
            }
            Stage::Start | Stage::Relays => {
                let loaded = self.context.relays.load(&row);
                loaded.map_err(|fault| LoadError::new(Table::Relays, &row.scope, &fault))
            }
            Stage::Logs => self.logs.add(row),
        }
    }

    /// Gives a center that can publish at once, and the loader of its ledger. The center counts nothing until it
    /// has been given that ledger.
    pub fn finish(self, now: Now) -> Result<(Center, LedgerLoader), LoadError> {
        let mut context = self.context;
        context.now = now;
        if context.relays.expect_unknown_ones(context.restore.floor) {
            context.listening = Some(Listening::begin(now));
        }
        let mut channels = Channels::default();
        let mut heads = BTreeMap::new();
        for stored in self.logs.finish()? {
            let channel = Channel::new(stored, &context);
            heads.insert(channel.name().clone(), channel.log().record().head());
            channels.insert(channel);
            channels.take_turn(&mut context);
        }
        let ledger = LedgerLoader::new(Start {
            heads,
            sites: context.relays.sites().clone(),
            contacts: context.relays.last_contacts(),
            now,
        });
        Ok((Center::new(channels, context), ledger))
    }
}
