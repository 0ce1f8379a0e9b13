//! Makes each blob once for all of a generator's edges: from the patch in its update, or else from a relay.

use std::sync::Arc;

use anyhow::Result;
use deltafan_blobs::{Ending, Reply, fetch};
use deltafan_core::ChannelName;
use deltafan_core::pack::block::BlockName;
use deltafan_core::pack::{Fetched, Want};
use tokio::runtime::{Builder, Runtime};

use super::orders::Assignment;
use crate::requests::http_client;

pub(super) struct BlobSource {
    runtime: Runtime,
    http: reqwest::Client,
    url: String,
    token: String,
}

impl BlobSource {
    pub(super) fn new(Assignment { servers, token, ca_file, .. }: &Assignment) -> Result<Self> {
        let (runtime, http) =
            (Builder::new_current_thread().enable_all().build()?, http_client(ca_file.as_deref())?);
        Ok(Self { runtime, http, url: servers[0].url(), token: token.clone() })
    }

    /// The values, in memory. The generator's other edges wait meanwhile.
    pub(super) fn fetch(&self, channel: &ChannelName, wants: &[Want]) -> Result<Fetched> {
        let ask = |BlockName { blob, base, offset }, _| async move {
            let request = self.http.get(format!("{}/v1/channels/{channel}/blobs/{blob}", self.url));
            let request =
                request.bearer_auth(&self.token).query(&[("offset", offset)]).query(&[("base", base)]);
            let block = async { request.send().await?.error_for_status()?.bytes().await };
            block.await.map_or_else(
                |error| Ending::Lost(error.to_string()).into(),
                |bytes| Reply { bytes, ending: Ending::Whole },
            )
        };
        Ok(self.runtime.block_on(fetch(&Arc::default(), wants.to_vec(), 1, ask))?.values)
    }
}
