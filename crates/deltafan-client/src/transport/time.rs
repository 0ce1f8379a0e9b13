//! Asking a relay for the center's time.

use reqwest::{Method, StatusCode};
use serde::Deserialize;
use tokio::time::timeout;

use super::{Endpoint, STALE_HEADER};
use crate::error::Fault;
use crate::machine::TimeReply;

const MAX_BODY_BYTES: usize = 1024;

#[derive(Deserialize)]
struct Time {
    now_ms: u64,
}

impl Endpoint {
    pub(crate) async fn center_time(&self) -> Result<TimeReply, Fault> {
        let exchange = async {
            let response = self.as_observer().request(Method::GET, "time").send().await?;
            let is_stale = response.headers().contains_key(STALE_HEADER);
            match response.status() {
                StatusCode::OK => {
                    let time: Time = serde_json::from_slice(&self.body(response, MAX_BODY_BYTES).await?)
                        .map_err(|cause| {
                            Fault::Protocol(format!("the relay's time makes no sense: {cause}"))
                        })?;
                    Ok(TimeReply::Told { center_ms: time.now_ms })
                }
                // A relay of release 0.2 does not have this call.
                StatusCode::NOT_FOUND if is_stale => {
                    Err(Fault::Protocol("the relay has lost the center, and does not tell the time".into()))
                }
                StatusCode::NOT_FOUND => Ok(TimeReply::NotOffered),
                _ => Err(self.refusal(response).await),
            }
        };
        timeout(2 * self.connect_timeout, exchange).await?
    }
}
