//! Nacos's configuration service. What its HTTP and its gRPC protocol have in common is here.
//!
//! A client lists the MD5 of each configuration that it has, is told which differ, and reads those.

mod frames;
mod grpc;
mod http;
mod login;
mod session;

use std::{sync::Arc, time::Instant};

use deltafan_core::{ChannelName, Value, ValueHash};
use deltafan_server::HttpError;
pub(crate) use grpc::serve as serve_grpc;
pub(crate) use http::respond;

use crate::{
    edge::{Item, Receipt},
    edge_table::Handle,
    peer::Peer,
    refusal::unfit,
    texts::{self, Made, Name, Text},
    view::View,
    who::Who,
};

/// Clients look for gRPC this many ports above the address that they are given.
pub const GRPC_PORT_OFFSET: u16 = 1000;

/// Nacos's default namespace. Clients give either this name or none.
const PUBLIC: &str = "public";
/// This is longer than an MD5 in hex, so a text that is cut to it still differs from every MD5.
const MAX_MD5_BYTES: usize = 40;
const MAX_DATA_ID_BYTES: usize = 256;
const CREDENTIAL_HINT: &str = "give the client a user name, and an edge token as its password";
const UNSUPPORTED: &str = "a deltafan relay serves only the reading of configurations, and listening to them; \
    publish with `deltafan put`, and keep naming on a Nacos server";

/// The item that a client means by these names.
fn item(tenant: &str, group: &str, data_id: &str) -> Result<Item, HttpError> {
    let bad = |cause: &dyn std::fmt::Display| HttpError::bad_request("bad_channel", cause.to_string());
    // If a namespace could hold a dot, two pairs of namespace and group could name the same channel.
    if tenant.contains('.') {
        return Err(bad(&"a namespace may have no dot"));
    }
    if data_id.len() > MAX_DATA_ID_BYTES {
        return Err(bad(&format!("a data id may have at most {MAX_DATA_ID_BYTES} bytes")));
    }
    let namespace = if tenant.is_empty() { PUBLIC } else { tenant };
    let group = if group.is_empty() { "DEFAULT_GROUP" } else { group };
    Ok(Item {
        channel: format!("nacos.{namespace}.{group}").parse().map_err(|cause| bad(&cause))?,
        key: Some(data_id.parse().map_err(|cause| bad(&format!("the data id {cause}")))?),
    })
}

/// The namespace and the group of a channel that [`item`] has named.
fn namespace_and_group(channel: &ChannelName) -> (&str, &str) {
    channel.as_str().strip_prefix("nacos.").and_then(|rest| rest.split_once('.')).unwrap_or_default()
}

fn data_id(item: &Item) -> &str {
    item.key.as_ref().map_or("", |key| key.as_str())
}

/// Nacos keeps a type beside each configuration. Here it follows from the name.
fn config_type(item: &Item) -> &'static str {
    match data_id(item).rsplit('.').next() {
        Some("properties") => "properties",
        Some("yaml" | "yml") => "yaml",
        Some("json") => "json",
        Some("xml") => "xml",
        Some("html") => "html",
        Some("toml") => "toml",
        _ => "text",
    }
}

/// The item's value, with its hash. An empty value counts as none, because Nacos has no empty configuration and
/// its clients do not agree on the MD5 of one.
fn value<'a>(item: &Item, view: &'a View) -> Option<(&'a Value, ValueHash)> {
    view.content.as_ref()?.get_hashed(data_id(item)).filter(|(value, _)| !value.is_empty())
}

async fn text(item: &Item, view: &View, peer: &Peer<'_>) -> Result<Option<Made>, HttpError> {
    let Some((value, hash)) = value(item, view) else { return Ok(None) };
    let value = value.clone();
    let made = peer.gateways.texts.get(Name::Value(hash), move || texts::load(&value)).await?;
    Ok(Some(made.map_err(|reason| format!("{} {reason}, so Nacos cannot carry it", data_id(item)).into())))
}

/// What a read has found.
struct Reading {
    view: View,
    /// The configuration, if `view` has it.
    text: Option<Arc<Text>>,
}

async fn read(item: &Item, who: &Who, peer: &Peer<'_>) -> Result<Reading, HttpError> {
    let edges = &peer.gateways.edges;
    peer.authorize(who, &item.channel, CREDENTIAL_HINT)?;
    let view = edges.read(who, edges.find(who).as_ref(), &item.channel).await?;
    match text(item, &view, peer).await? {
        Some(Ok(text)) => Ok(Reading { view, text: Some(text) }),
        Some(Err(reason)) => Err(unfit(reason.to_string())),
        None => check_absence(item, &view, who, peer).map(|()| Reading { view, text: None }),
    }
}

fn check_absence(item: &Item, view: &View, who: &Who, peer: &Peer) -> Result<(), HttpError> {
    peer.gateways.check_absence(who, &item.channel, view, |view| value(item, view).is_some())
}

/// A configuration that a client listens to, and the MD5 of its copy. That is empty if the client has no copy.
struct Listed {
    item: Item,
    md5: Box<str>,
}

fn authorize(listed: &[Listed], who: &Who, peer: &Peer) -> Result<(), HttpError> {
    for of_one_channel in listed.chunk_by(|one, other| one.item.channel == other.item.channel) {
        peer.authorize(who, &of_one_channel[0].item.channel, CREDENTIAL_HINT)?;
    }
    Ok(())
}

/// Notes what the client has, and returns the places in `listed` of what it must read again.
///
/// A channel that cannot be had now does not hold up the others. It is an error only if nothing has changed.
async fn changes(
    listed: &[Listed],
    who: &Who,
    edge: &Handle,
    peer: &Peer<'_>,
) -> Result<Vec<usize>, HttpError> {
    let asked_at = Instant::now();
    let mut changed = Vec::new();
    let mut failure = None;
    for (place, Listed { item, md5 }) in listed.iter().enumerate() {
        let compare = async {
            let view = edge.view(&item.channel, asked_at).await?;
            let receipt = match text(item, &view, peer).await? {
                Some(Ok(text)) if text.md5.eq_ignore_ascii_case(md5) => Receipt::Has,
                Some(Ok(_)) => Receipt::Lacks,
                Some(Err(reason)) => Receipt::Unfit(reason),
                None if md5.is_empty() => Receipt::Has,
                None => check_absence(item, &view, who, peer).map(|()| Receipt::Lacks)?,
            };
            if receipt == Receipt::Lacks {
                changed.push(place);
            }
            edge.note(item, &view, receipt);
            Ok::<_, HttpError>(())
        };
        failure = compare.await.err().or(failure);
    }
    match failure {
        Some(refusal) if changed.is_empty() => Err(refusal),
        _ => Ok(changed),
    }
}

/// The MD5 that a client has sent. It is cut, because a poll keeps it in memory while it waits.
fn md5(text: &str) -> Box<str> {
    deltafan_core::limits::cut(text, MAX_MD5_BYTES).into()
}

/// Refuses a request that lists too many configurations. The edge's own limit does not bound the list, because a
/// request may repeat a configuration.
fn check_count(listed: usize) -> Result<(), HttpError> {
    let limit = crate::edge_table::MAX_WATCHES_PER_EDGE;
    if listed > limit {
        let message = format!("a request may list {limit} configurations");
        return Err(HttpError::bad_request("too_many_subscriptions", message));
    }
    Ok(())
}
