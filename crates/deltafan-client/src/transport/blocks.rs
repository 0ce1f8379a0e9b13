//! Asking a relay for a block of a blob.

use deltafan_blobs::{Ending, Reply};
use deltafan_core::ChannelName;
use deltafan_core::pack::block::{BlockName, MAX_BLOCK_BYTES};
use reqwest::{Method, StatusCode};
use tokio::time::timeout;

use super::Endpoint;
use crate::error::Fault;
use crate::machine::PackVersions;

/// Gives as much of the block as arrives.
pub(crate) async fn ask_for_block(
    endpoint: &Endpoint,
    channel: &ChannelName,
    name: BlockName,
    pack: Option<PackVersions>,
) -> Reply {
    let request = endpoint
        .as_observer()
        .request(Method::GET, &format!("channels/{channel}/blobs/{}", name.blob))
        .query(&[("offset", name.offset)])
        .query(&[("base", name.base)])
        .query(&[("since", pack.map(|pack| pack.from)), ("version", pack.map(|pack| pack.to))]);
    let mut bytes = Vec::new();
    let receive = async {
        let response = timeout(endpoint.silence_timeout, request.send()).await??;
        match response.status() {
            StatusCode::OK => {
                endpoint.read_into(&mut bytes, response, MAX_BLOCK_BYTES).await.map(|()| Ending::Whole)
            }
            StatusCode::NOT_FOUND => Ok(Ending::Gone),
            _ => Err(endpoint.refusal(response).await),
        }
    };
    let ending = receive.await.unwrap_or_else(|fault| match fault {
        Fault::Silent => Ending::Lost(fault.to_string()),
        _ => Ending::Broken(fault.to_string()),
    });
    Reply { bytes: bytes.into(), ending }
}
