//! The relays' addresses, and the HTTP requests with which every transport begins.

use std::sync::Arc;
use std::time::Duration;

use deltafan_core::protocol::Subscribe;
use deltafan_core::results::StartingPoint;
use deltafan_core::{ChannelName, EdgeId, Labels, Version};
use reqwest::{Method, RequestBuilder, Response};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio::time::timeout;
use url::Url;

use super::tls::Verifier;
use crate::config::Config;
use crate::error::{Error, Fault};
use crate::http_clients::HttpClients;
use crate::token::Token;

/// Enough for an error or a token.
const SHORT_BODY_BYTES: usize = 64 * 1024;

/// The configured relays, and what all requests to them have in common.
pub(crate) struct Relays {
    http: Arc<HttpClients>,
    verifier: Option<Arc<Verifier>>,
    addresses: Vec<String>,
    identity: Option<Identity>,
    connect_timeout: Duration,
    silence_timeout: Duration,
    heartbeat: Option<Duration>,
}

/// What tells one edge from another in its requests. An observer has none of it, and gives only its release.
#[derive(Clone)]
struct Identity {
    edge: EdgeId,
    labels: Labels,
    /// Tells relays that a new stream is this client's own, and not that of another machine with its id.
    instance: u32,
}

impl Relays {
    pub(crate) fn new(config: &Config) -> Result<Self, Error> {
        let urls = config.relays.iter().map(|text| parse_base(text)).collect::<Result<Vec<_>, _>>()?;
        if urls.is_empty() || config.transports.is_empty() {
            return Err(Error::Config("a client needs at least one relay and one transport".into()));
        }
        // Reading the system's certificates is slow, and fails where there are none.
        let needs_tls = config.ca_file.is_some() || urls.iter().any(|url| url.scheme() == "https");
        let verifier = needs_tls.then(|| Verifier::new(config.ca_file.as_deref())).transpose()?;
        let failed = |cause| Error::Config(format!("cannot set up HTTP: {cause}"));
        let labels = config.labels.clone();
        Ok(Self {
            http: HttpClients::new(&urls, || Self::http_settings(verifier.clone()), failed)?,
            verifier,
            addresses: urls.iter().map(|url| url.as_str().trim_end_matches('/').to_owned()).collect(),
            identity: config.edge.clone().map(|edge| Identity { edge, labels, instance: fastrand::u32(1..) }),
            connect_timeout: config.connect_timeout,
            silence_timeout: config.silence_timeout,
            heartbeat: config.heartbeat,
        })
    }

    fn http_settings(verifier: Option<Arc<Verifier>>) -> Result<reqwest::ClientBuilder, Error> {
        // TCP keepalive is off, because heartbeats find a dead connection, and cost a quiet one fewer bytes.
        let http = reqwest::Client::builder().redirect(reqwest::redirect::Policy::none()).tcp_keepalive(None);
        Ok(match verifier {
            Some(verifier) => http.tls_backend_preconfigured(verifier.client_config()?),
            None => http.tls_certs_only([]),
        })
    }

    /// The relays' base addresses, without a slash at the end.
    pub(crate) fn addresses(&self) -> &[String] {
        &self.addresses
    }

    /// The relay with this index in [`Self::addresses`], as `token` reaches it.
    pub(crate) fn endpoint(&self, relay: usize, token: &Token) -> Endpoint {
        if let Some(verifier) = &self.verifier {
            verifier.note_passed(token.issued_at.unwrap_or_default());
        }
        Endpoint {
            http: self.http.clone(),
            base: self.addresses[relay].clone(),
            token: token.clone(),
            identity: self.identity.clone(),
            connect_timeout: self.connect_timeout,
            silence_timeout: self.silence_timeout,
            heartbeat: self.heartbeat,
        }
    }
}

fn parse_base(text: &str) -> Result<Url, Error> {
    let usable = |url: &Url| {
        matches!(url.scheme(), "http" | "https")
            && url.query().or(url.fragment()).or(url.password()).is_none()
            && url.username().is_empty()
    };
    Url::parse(text).ok().filter(usable).ok_or_else(|| {
        let text = deltafan_core::quotable(text);
        Error::Config(format!(
            "{text:?} is not a relay's base address, such as https://relay.example.com:7410"
        ))
    })
}

/// One relay, as one holder of one token reaches it.
#[derive(Clone)]
pub(crate) struct Endpoint {
    http: Arc<HttpClients>,
    base: String,
    pub(crate) token: Token,
    identity: Option<Identity>,
    pub(crate) connect_timeout: Duration,
    pub(super) silence_timeout: Duration,
    pub(super) heartbeat: Option<Duration>,
}

impl std::fmt::Debug for Endpoint {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str(&self.base)
    }
}

impl Endpoint {
    /// The same endpoint without the edge's id, for requests beside the connection. If those counted as the edge's,
    /// they would withdraw its answers, supersede its stream, and keep it online after it has gone.
    pub(crate) fn as_observer(&self) -> Self {
        Self { identity: None, ..self.clone() }
    }

    /// Asks the center, through this relay, for a token that lasts longer.
    pub(crate) async fn renew_token(&self) -> Result<Token, Fault> {
        self.ask_for_token(self.as_observer().request(Method::POST, "token")).await
    }

    /// Asks the center for the token that it holds in place of this one.
    pub(crate) async fn trade_token(&self, secret: &str) -> Result<Token, Fault> {
        self.ask_for_token(self.request(Method::POST, "token").json(&serde_json::json!({ "secret": secret })))
            .await
    }

    async fn ask_for_token(&self, request: RequestBuilder) -> Result<Token, Fault> {
        #[derive(Deserialize)]
        struct Renewed {
            token: String,
        }

        let renewed: Renewed = self.ask(request).await?;
        let token = Token::parse(&renewed.token).ok();
        match token {
            Some(token) if self.token.vouches_for(&token) => Ok(token),
            Some(_) => {
                Err(Fault::Protocol("the new token names a key that the center has not endorsed".into()))
            }
            None => Err(Fault::Protocol("the relay's answer holds no token".into())),
        }
    }

    /// Asks the center, through this relay, how far this edge has come.
    pub(crate) async fn locate(&self, channel: &ChannelName) -> Result<StartingPoint, Fault> {
        self.ask(self.request(Method::GET, &format!("channels/{channel}/cursor"))).await
    }

    /// Asks the center, through this relay, for the newest version that this edge may have.
    pub(crate) async fn newest(&self, channel: &ChannelName) -> Result<Version, Fault> {
        #[derive(Deserialize)]
        struct Newest {
            version: Version,
        }

        let newest: Newest =
            self.ask(self.request(Method::GET, &format!("channels/{channel}/newest"))).await?;
        Ok(newest.version)
    }

    /// Makes a request whose reply is short JSON.
    async fn ask<Reply: DeserializeOwned>(&self, request: RequestBuilder) -> Result<Reply, Fault> {
        let response = timeout(self.silence_timeout, request.send()).await??;
        if !response.status().is_success() {
            return Err(self.refusal(response).await);
        }
        serde_json::from_slice(&self.body(response, SHORT_BODY_BYTES).await?)
            .map_err(|cause| Fault::Protocol(format!("the relay's response makes no sense: {cause}")))
    }

    pub(super) fn request(&self, method: Method, path: &str) -> RequestBuilder {
        let request = self
            .http
            .to(&self.base)
            .request(method, format!("{}/v1/{path}", self.base))
            .bearer_auth(&self.token.text);
        let Some(Identity { edge, labels, .. }) = &self.identity else { return request };
        let labels = (!labels.is_empty()).then(|| labels.as_str());
        request.query(&[("edge", Some(edge.as_str())), ("labels", labels)])
    }

    pub(super) fn post_answer(&self, channel: &ChannelName) -> RequestBuilder {
        self.request(Method::POST, &format!("channels/{channel}/acks"))
    }

    /// A request that brings updates. It tells the relay what this client can do.
    pub(super) fn listen(&self, path: &str) -> RequestBuilder {
        self.request(Method::GET, path)
            .query(&[("packs", true), ("stale_first", true), ("checks_expiry", true)])
            .query(&[("release", concat!("rust/", env!("CARGO_PKG_VERSION")))])
            .query(&[("instance", self.identity.as_ref().map(|identity| identity.instance))])
            .query(&[("heartbeat", self.heartbeat.map(|heartbeat| heartbeat.as_secs()))])
    }

    /// A request for a channel's `events` or `updates`.
    pub(super) fn follow(&self, resource: &str, from: &Subscribe) -> RequestBuilder {
        self.listen(&format!("channels/{}/{resource}", from.channel))
            .query(&[("since", from.version)])
            .query(&[("digest", from.digest)])
            .query(&[("sig", from.sig)])
            .query(&[("snapshot", from.snapshot.then_some(true))])
            .query(&[("withdraw", from.withdraw.then_some(true))])
    }

    pub(super) async fn body(&self, response: Response, max_bytes: usize) -> Result<Vec<u8>, Fault> {
        let mut body = Vec::new();
        self.read_into(&mut body, response, max_bytes).await.map(|()| body)
    }

    /// Reads a response's body. After a fault, `body` has what came before it.
    pub(super) async fn read_into(
        &self,
        body: &mut Vec<u8>,
        mut response: Response,
        max_bytes: usize,
    ) -> Result<(), Fault> {
        while let Some(chunk) = timeout(self.silence_timeout, response.chunk()).await?? {
            if body.len() + chunk.len() > max_bytes {
                return Err(Fault::Protocol(format!("the relay's answer is over {max_bytes} bytes")));
            }
            body.extend_from_slice(&chunk);
        }
        Ok(())
    }

    /// The fault that a response with an unwanted status stands for.
    pub(super) async fn refusal(&self, response: Response) -> Fault {
        #[derive(Deserialize)]
        struct Body {
            error: Refusal,
        }
        #[derive(Deserialize)]
        struct Refusal {
            code: String,
            message: String,
        }

        let status = response.status();
        let body = self.body(response, SHORT_BODY_BYTES).await.unwrap_or_default();
        match serde_json::from_slice(&body) {
            // These mean that a proxy has changed the request, as by stripping the headers of an upgrade.
            Ok(Body { error }) if matches!(status.as_u16(), 400 | 404 | 426) => {
                Fault::Protocol(error.message)
            }
            Ok(Body { error: Refusal { code, message } }) => Fault::Refused { code, message },
            Err(_) => Fault::Protocol(format!("unexpected answer {status}")),
        }
    }
}
