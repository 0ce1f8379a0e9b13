//! Reading a stream of server-sent events.

use std::io;

use deltafan_core::ChannelName;
use deltafan_core::limits::MAX_PART_BYTES;
use deltafan_core::protocol::Assembler;
use futures_util::{StreamExt, TryStreamExt};
use reqwest::{Response, StatusCode};
use tokio_util::codec::{FramedRead, LinesCodec};
use tokio_util::io::StreamReader;

use super::http::about_channel;
use super::silence::SilenceTimer;
use super::{Endpoint, Inbox, closed_by_relay};
use crate::error::Fault;
use crate::machine::Incoming;

const MAX_LINE_BYTES: usize = MAX_PART_BYTES + "data: \r".len();

/// Delivers one channel's stream until it ends.
pub(super) async fn read(
    endpoint: Endpoint,
    channel: ChannelName,
    response: Response,
    inbox: Inbox,
) -> Result<(), Fault> {
    if response.status() != StatusCode::OK {
        inbox.deliver(about_channel(&channel, endpoint.refusal(response).await)?).await;
        return Ok(());
    }
    let bytes =
        StreamReader::new(response.bytes_stream().map_err(|error| io::Error::other(Fault::from(error))));
    let mut silence = SilenceTimer::new(&endpoint);
    let mut lines = FramedRead::new(silence.over(bytes), LinesCodec::new_with_max_length(MAX_LINE_BYTES));
    let mut assembler = Assembler::default();
    while let Some(line) = silence.wait(lines.next()).await? {
        let line = line.map_err(|error| Fault::Network(error.to_string()))?;
        // A message is one line of JSON. The client resumes by its own position, so it ignores event ids.
        if let Some(json) = line.strip_prefix("data:") {
            inbox.deliver_message(json.as_bytes(), &mut assembler).await?;
        } else if line.starts_with(':') {
            inbox.deliver(Incoming::Heartbeat).await;
        }
    }
    Err(closed_by_relay())
}
