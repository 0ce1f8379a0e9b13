//! Plain HTTP calls on JSON values.

use reqwest::header::HeaderMap;
use reqwest::{Client, Method, RequestBuilder};
use serde_json::Value;

use super::wait::poll;
use super::{Certificate, within};

/// A client for one server. It keeps no connection, so it works across restarts, and it never decompresses.
#[derive(Clone)]
pub(crate) struct Http {
    pub(super) base: String,
    pub(super) headers: HeaderMap,
    pub(super) certificate: Option<Certificate>,
    client: Client,
}

impl Http {
    pub(crate) fn new(base: &str) -> Self {
        Self::trusting(base, None)
    }

    pub(crate) fn trusting(base: &str, certificate: Option<&Certificate>) -> Self {
        let roots = certificate.map(|certificate| reqwest::Certificate::from_der(&certificate.ca).unwrap());
        let builder = Client::builder().no_proxy().no_gzip().no_zstd().pool_max_idle_per_host(0);
        let client = builder.tls_certs_only(roots).build().unwrap();
        Self { base: base.to_owned(), headers: HeaderMap::new(), certificate: certificate.cloned(), client }
    }

    pub(crate) fn with_token(&self, token: &str) -> Self {
        self.with_header("authorization", &format!("Bearer {token}"))
    }

    pub(crate) fn with_header(&self, name: &str, value: &str) -> Self {
        let mut http = self.clone();
        http.headers.insert(name.parse::<reqwest::header::HeaderName>().unwrap(), value.parse().unwrap());
        http
    }

    pub(crate) async fn get(&self, path: &str) -> Reply {
        self.send(Method::GET, path, "").await
    }

    pub(crate) async fn post(&self, path: &str, body: &Value) -> Reply {
        self.send(Method::POST, path, body.to_string()).await
    }

    pub(crate) async fn post_bytes(&self, path: &str, body: impl Into<Vec<u8>>) -> Reply {
        self.send(Method::POST, path, body).await
    }

    pub(crate) async fn put(&self, path: &str, body: impl Into<Vec<u8>>) -> Reply {
        self.send(Method::PUT, path, body).await
    }

    pub(crate) async fn delete(&self, path: &str) -> Reply {
        self.send(Method::DELETE, path, "").await
    }

    pub(crate) async fn send(&self, method: Method, path: &str, body: impl Into<Vec<u8>>) -> Reply {
        self.try_send(method, path, body).await.unwrap_or_else(|error| panic!("no answer: {error:?}"))
    }

    /// `None` if the server is not there.
    pub(crate) async fn try_get(&self, path: &str) -> Option<Reply> {
        self.try_send(Method::GET, path, "").await.ok()
    }

    pub(crate) async fn try_send(
        &self,
        method: Method,
        path: &str,
        body: impl Into<Vec<u8>>,
    ) -> reqwest::Result<Reply> {
        let call = format!("{method} {path}");
        let response = within(&call, self.request(method, path).body(body.into()).send()).await?;
        let (status, headers) = (response.status().as_u16(), response.headers().clone());
        let body = within(&call, response.bytes()).await?.to_vec();
        Ok(Reply { status, headers, body, call })
    }

    /// Polls until the JSON answer has every field of `fields`, at any depth, and returns it.
    pub(crate) async fn get_until(&self, path: &str, fields: Value) -> Value {
        let mut last = None;
        let found = poll(async || {
            let reply = self.try_get(path).await?;
            last = Some(reply.text());
            serde_json::from_slice(&reply.body).ok().filter(|answer| has_fields(answer, &fields))
        });
        let found = found.await;
        found.unwrap_or_else(|| {
            panic!("{path} never showed {fields}; it last said {}", last.unwrap_or_default())
        })
    }

    pub(crate) fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.client.request(method, format!("{}{path}", self.base)).headers(self.headers.clone())
    }
}

fn has_fields(actual: &Value, wanted: &Value) -> bool {
    match (actual, wanted) {
        (Value::Object(_), Value::Object(fields)) => {
            fields.iter().all(|(name, value)| has_fields(&actual[name], value))
        }
        (Value::Array(actual), Value::Array(wanted)) => {
            actual.len() == wanted.len() && actual.iter().zip(wanted).all(|(a, w)| has_fields(a, w))
        }
        (Value::Number(actual), Value::Number(wanted)) => actual.as_f64() == wanted.as_f64(),
        _ => actual == wanted,
    }
}

pub(crate) struct Reply {
    pub(crate) status: u16,
    pub(crate) headers: HeaderMap,
    pub(crate) body: Vec<u8>,
    call: String,
}

impl Reply {
    #[track_caller]
    pub(crate) fn expect(self, status: u16) -> Self {
        assert_eq!(self.status, status, "{} answered {:.2000}", self.call, self.text());
        self
    }

    /// Asserts a refusal with this status and code, and returns its message.
    #[track_caller]
    pub(crate) fn refused(self, status: u16, code: &str) -> String {
        let error = self.expect(status).json()["error"].take();
        assert_eq!(error["code"], code, "{error}");
        error["message"].as_str().unwrap().to_owned()
    }

    #[track_caller]
    pub(crate) fn json(&self) -> Value {
        serde_json::from_slice(&self.body)
            .unwrap_or_else(|_| panic!("{} answered {} {:.2000}", self.call, self.status, self.text()))
    }

    pub(crate) fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into_owned()
    }

    pub(crate) fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(|value| value.to_str().unwrap())
    }
}
