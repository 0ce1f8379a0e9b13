//! The ordinary HTTP client, for calls to the center and for downloads of large values.

use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use reqwest::Client;

pub(crate) const REQUEST_LIMIT: Duration = Duration::from_secs(120);
const CONNECT_LIMIT: Duration = Duration::from_secs(10);
/// Enough for the center to commit in large groups, and few enough for its open-file limit.
pub(crate) const CONCURRENT_PUBLISHES: usize = 256;

pub(crate) fn http_client(ca_file: Option<&Path>) -> Result<Client> {
    // The edges cannot use a proxy, and one between the conductor and the center would be in every time.
    let tls = rustls::ClientConfig::clone(&*crate::wire::tls::client_config(ca_file)?);
    let builder = Client::builder()
        .no_proxy()
        .tls_backend_preconfigured(tls)
        .pool_max_idle_per_host(CONCURRENT_PUBLISHES);
    Ok(builder.connect_timeout(CONNECT_LIMIT).timeout(REQUEST_LIMIT).build()?)
}
