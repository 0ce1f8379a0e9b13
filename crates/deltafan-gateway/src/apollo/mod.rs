//! Apollo's configuration service: discovery, reads, and the long poll for notifications.
//!
//! A namespace is looked for in the client's cluster, its data center and `default`, and the first channel that
//! exists is served whole.

mod forms;
mod notifications;
mod reads;
mod signature;

use deltafan_core::ChannelName;
use deltafan_server::HttpError;
use forms::Form;
use http::{Method, request::Parts};
use percent_encoding::percent_decode_str;
use serde_json::json;

use crate::{
    edge::Item,
    edge_table::Handle,
    http1::{self, JSON, Parameters, Request, Response, header},
    peer::Peer,
    refusal::{malformed, unsupported},
    who::Who,
};

const DEFAULT_CLUSTER: &str = "default";
const CREDENTIAL_HINT: &str = "give the client an edge token as the secret of its access key";
const FILE_ENDINGS: [&str; 5] = [".xml", ".json", ".yml", ".yaml", ".txt"];

/// This is one more than the longest path has, so that a longer path matches no route.
const MAX_SEGMENTS: usize = 6;

enum Call {
    Done(Response),
    Listen(notifications::Poll),
}

pub(crate) async fn respond(request: Request, peer: &Peer<'_>) -> Result<Response, HttpError> {
    // The routing is boxed, so that it does not enlarge every poll that waits.
    let call = Box::pin(route(request, peer)).await?;
    match call {
        Call::Done(response) => Ok(response),
        Call::Listen(poll) => poll.respond(peer).await,
    }
}

async fn route(request: Request, peer: &Peer<'_>) -> Result<Call, HttpError> {
    let (request, _body) = request.into_parts();
    let segments = request.uri.path().split('/').filter(|segment| !segment.is_empty()).take(MAX_SEGMENTS);
    let segments: Vec<_> = segments.map(|segment| percent_decode_str(segment).decode_utf8_lossy()).collect();
    let segments: Vec<&str> =
        segments.iter().map(AsRef::as_ref).filter(|_| request.method == Method::GET).collect();
    let parameters = Parameters::of(&request.uri, &[]);
    let (form, app, cluster, namespace) = match segments[..] {
        ["services", "config"] => return discover(&request, peer).map(Call::Done),
        ["notifications", "v2"] => {
            let client =
                Client::of(&request, &parameters, parameters.get("appId"), parameters.get("cluster"), peer);
            return notifications::Poll::new(client.await?, parameters.get("notifications"), peer)
                .map(Call::Listen);
        }
        ["configs", app, cluster, namespace] => (None, app, cluster, namespace),
        ["configfiles", "json", app, cluster, namespace] => (Some(Form::Json), app, cluster, namespace),
        ["configfiles", "raw", app, cluster, namespace] => {
            let is_file = FILE_ENDINGS.iter().any(|ending| namespace.to_ascii_lowercase().ends_with(ending));
            (Some(if is_file { Form::File } else { Form::Properties }), app, cluster, namespace)
        }
        ["configfiles", app, cluster, namespace] => (Some(Form::Properties), app, cluster, namespace),
        _ => {
            return Err(unsupported(
                "a deltafan relay serves only Apollo's /services/config, /configs, /configfiles and \
                 /notifications/v2; publish with `deltafan put`",
            ));
        }
    };
    let client = Client::of(&request, &parameters, app, cluster, peer).await?;
    reads::respond(&client, namespace, form, parameters.get("releaseKey"), peer).await.map(Call::Done)
}

/// Replies to a client that asks where the configuration service is, with the address that it has just used.
fn discover(request: &Parts, peer: &Peer) -> Result<Response, HttpError> {
    peer.admit(None)?;
    let own_scheme = if peer.gateways.settings.has_tls { "https" } else { "http" };
    let scheme = peer.forwarded(&request.headers, "x-forwarded-proto").unwrap_or(own_scheme);
    let host =
        peer.forwarded(&request.headers, "x-forwarded-host").unwrap_or(header(&request.headers, "host"));
    if host.is_empty() {
        return Err(malformed("discovery needs the header Host"));
    }
    let service = json!({"appName": "APOLLO-CONFIGSERVICE", "instanceId": host, "homepageUrl": format!("{scheme}://{host}/")});
    Ok(http1::reply(JSON, json!([service]).to_string()))
}

/// The sender of a request.
struct Client {
    who: Who,
    /// Its edge, if that is listening here.
    edge: Option<Handle>,
    app: String,
    /// The clusters to look in for a namespace, in order.
    clusters: Vec<String>,
}

/// A channel in which a namespace may be found.
struct Place<'a> {
    cluster: &'a str,
    item: Item,
}

impl Client {
    async fn of(
        request: &Parts,
        parameters: &Parameters<'_>,
        app: &str,
        cluster: &str,
        peer: &Peer<'_>,
    ) -> Result<Self, HttpError> {
        if app.is_empty() || cluster.is_empty() {
            return Err(HttpError::bad_request("bad_query", "give an appId and a cluster"));
        }
        let claims = signature::verify(request, app, peer).await?;
        let source = peer.source(&request.headers).to_string();
        let data_center = parameters.get("dataCenter");
        let identify = |ip: &str| {
            let own = [("gateway", "apollo"), ("app", app), ("cluster", cluster), ("ip", ip)];
            let labels = peer
                .labels(own.into_iter().chain([("idc", data_center), ("label", parameters.get("label"))]))?;
            // Containers on different hosts often have the same address, so the source counts too.
            let instance = format!("{source} {cluster}");
            Ok::<_, HttpError>(Who::new(claims.clone(), &["apollo", app, ip], &instance, labels))
        };
        let named = Some(parameters.get("ip")).filter(|ip| !ip.is_empty() && *ip != source);
        let mut who = identify(named.unwrap_or(&source))?;
        let mut edge = peer.gateways.edges.find(&who);
        // Some clients name their address when they read, and not when they poll. Such a read belongs to the edge
        // that polls from the same source.
        if edge.is_none() && named.is_some() && parameters.get("notifications").is_empty() {
            let poller = identify(&source)?;
            edge = peer.gateways.edges.find(&poller);
            if edge.is_some() {
                who = poller;
            }
        }

        let mut clusters = Vec::new();
        for name in [if cluster == DEFAULT_CLUSTER { "" } else { cluster }, data_center, DEFAULT_CLUSTER] {
            if !name.is_empty() && !clusters.iter().any(|own| own == name) {
                clusters.push(name.to_owned());
            }
        }
        Ok(Self { who, edge, app: app.to_owned(), clusters })
    }

    /// The places to look in for a namespace, in order. A client without a credential gets only the public ones.
    fn places(&self, namespace: &str, peer: &Peer) -> Result<Vec<Place<'_>>, HttpError> {
        let namespace = without_properties_ending(namespace);
        let mut places = Vec::new();
        for cluster in &self.clusters {
            let channel: ChannelName = format!("apollo.{}.{cluster}.{namespace}", self.app)
                .parse()
                .map_err(|cause| HttpError::bad_request("bad_channel", format!("{cause}")))?;
            let is_last_chance = places.is_empty() && Some(cluster) == self.clusters.last();
            match peer.authorize(&self.who, &channel, CREDENTIAL_HINT) {
                Ok(()) => places.push(Place { cluster, item: Item { channel, key: None } }),
                Err(refusal)
                    if refusal.status.is_client_error() && self.who.is_anonymous() && !is_last_chance => {}
                Err(refusal) => return Err(refusal),
            }
        }
        Ok(places)
    }
}

fn without_properties_ending(namespace: &str) -> &str {
    let parts = namespace.rsplit_once('.').filter(|(_, ending)| ending.eq_ignore_ascii_case("properties"));
    parts.map_or(namespace, |(name, _)| name)
}
