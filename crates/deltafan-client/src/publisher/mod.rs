//! A typed client for the center's API.
//!
//! ```no_run
//! # async fn example(token: &str) -> Result<(), Box<dyn std::error::Error>> {
//! use std::time::Duration;
//! use deltafan_client::publisher::Publisher;
//!
//! let publisher = Publisher::builder(["https://center.example.com"], token).build()?;
//! let channel = "waf".parse()?;
//! let published = publisher.put(&channel, "rule".parse()?, "deny").await?;
//! let status = publisher.wait(&channel, published.version, 99.0, Duration::from_secs(30)).await?;
//! assert_eq!(status.reached, Some(true));
//! # Ok(())
//! # }
//! ```
//!
//! Each call tries the centers in turn until one responds. A write whose response is lost is repeated under
//! one idempotency key, so it happens at most once. Only after [`PublisherError::OutcomeUnknown`] is it
//! in doubt whether it happened.

mod admin;
mod blobs;
mod call;
mod error;
mod reads;
mod replace;
mod writes;

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::Duration;

pub use deltafan_api as api;
use reqwest::header::{AUTHORIZATION, HeaderMap, HeaderValue};
use reqwest::{Client, ClientBuilder, redirect};
use url::Url;

pub use self::admin::Download;
pub use self::error::PublisherError;
use crate::http_clients::HttpClients;

/// For how long a failing call is repeated by default: twice what a standby center needs to take over.
pub const DEFAULT_RETRY_FOR: Duration = Duration::from_secs(10);

const DEFAULT_ANSWER_TIMEOUT: Duration = Duration::from_secs(15);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(4);

/// The settings of a [`Publisher`].
#[must_use]
pub struct PublisherBuilder {
    urls: Vec<String>,
    token: String,
    ca_file: Option<PathBuf>,
    retry_for: Duration,
    answer_timeout: Duration,
}

impl PublisherBuilder {
    /// Trusts the certificates in this PEM file instead of the system's.
    pub fn ca_file(mut self, path: impl Into<PathBuf>) -> Self {
        self.ca_file = Some(path.into());
        self
    }

    /// For how long after its first failure a call is repeated. Every center is tried at least once.
    pub fn retry_for(mut self, duration: Duration) -> Self {
        self.retry_for = duration;
        self
    }

    /// How long a center may stay silent before the next is tried: 15 s by default.
    /// Large bodies and waits get more.
    pub fn answer_timeout(mut self, duration: Duration) -> Self {
        self.answer_timeout = duration;
        self
    }

    /// Checks the settings. It connects to nothing.
    pub fn build(self) -> Result<Publisher, PublisherError> {
        let centers = self.urls.iter().map(|url| parse_center(url)).collect::<Result<Vec<_>, _>>()?;
        if centers.is_empty() {
            return Err(PublisherError::Invalid("no center's URL was given".into()));
        }
        let mut authorization = HeaderValue::try_from(format!("Bearer {}", self.token))
            .map_err(|_| PublisherError::Invalid("the token holds a control character".into()))?;
        authorization.set_sensitive(true);

        Ok(Publisher {
            http: HttpClients::new(
                &centers,
                || self.http_settings(&centers, authorization.clone()),
                PublisherError::Invalid,
            )?,
            centers: centers.into(),
            preferred: Arc::default(),
            retry_for: self.retry_for,
            answer_timeout: self.answer_timeout,
            on_upload: OnUpload::default(),
        })
    }

    fn http_settings(
        &self,
        centers: &[Url],
        authorization: HeaderValue,
    ) -> Result<ClientBuilder, PublisherError> {
        let mut http = Client::builder()
            .default_headers(HeaderMap::from_iter([(AUTHORIZATION, authorization)]))
            .user_agent(concat!("deltafan/", env!("CARGO_PKG_VERSION")))
            .redirect(redirect::Policy::none())
            .connect_timeout(CONNECT_TIMEOUT);
        if let Some(path) = &self.ca_file {
            let tls =
                deltafan_tls::trusting(path).map_err(|error| PublisherError::Invalid(error.to_string()))?;
            http = http.tls_backend_preconfigured(tls);
        } else if centers.iter().all(|center| center.scheme() == "http") {
            // Loading the system's roots is slow, and fails on a machine that has none.
            http = http.tls_certs_only([]);
        }
        Ok(http)
    }
}

/// Calls the API of one deployment, through any of its centers. Clones share their connections.
#[derive(Debug, Clone)]
pub struct Publisher {
    http: Arc<HttpClients>,
    centers: Arc<[Url]>,
    /// The index of the center that responded last, which the next call tries first.
    preferred: Arc<AtomicUsize>,
    retry_for: Duration,
    answer_timeout: Duration,
    on_upload: OnUpload,
}

/// The application's function that is told how far uploads have come, if it has given one.
#[derive(Clone, Default)]
struct OnUpload {
    report: Option<Arc<dyn Fn(u64, u64) + Send + Sync>>,
}

impl OnUpload {
    fn call(&self, done_bytes: u64, total_bytes: u64) {
        if let Some(report) = &self.report {
            report(done_bytes, total_bytes);
        }
    }
}

impl fmt::Debug for OnUpload {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.report.is_some().fmt(out)
    }
}

impl Publisher {
    /// Starts from the base addresses of the centers, and a token.
    pub fn builder(urls: impl IntoIterator<Item = impl Into<String>>, token: &str) -> PublisherBuilder {
        PublisherBuilder {
            urls: urls.into_iter().map(Into::into).collect(),
            token: token.to_owned(),
            ca_file: None,
            retry_for: DEFAULT_RETRY_FOR,
            answer_timeout: DEFAULT_ANSWER_TIMEOUT,
        }
    }

    /// A clone that calls `report` as large values go up, with the bytes so far and in all.
    #[must_use]
    pub fn reporting_uploads(&self, report: impl Fn(u64, u64) + Send + Sync + 'static) -> Self {
        Self { on_upload: OnUpload { report: Some(Arc::new(report)) }, ..self.clone() }
    }

    /// A clone that repeats failing calls for at least this long.
    #[must_use]
    pub fn patient_for(&self, duration: Duration) -> Self {
        Self { retry_for: self.retry_for.max(duration), ..self.clone() }
    }
}

fn parse_center(text: &str) -> Result<Url, PublisherError> {
    let url = Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    url.filter(|url| url.query().is_none() && url.username().is_empty()).ok_or_else(|| {
        let text = deltafan_core::quotable(text);
        PublisherError::Invalid(format!("{text:?} is not a center's URL, such as http://127.0.0.1:7400"))
    })
}
