//! Connects to Kafka's brokers, and asks them about a topic.

use std::ops::Range;
use std::time::Duration;

use anyhow::{Context as _, Result, anyhow, ensure};
use krafka::auth::{AuthConfig, TlsConfig};
use krafka::consumer::{AutoOffsetReset, Consumer, IsolationLevel};
use krafka::error::ErrorCode;
use krafka::{Kafka, KrafkaError};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);
/// The most records that one poll gives.
const POLL_RECORDS: i32 = 1000;
const FETCH_BYTES: i32 = 8 << 20;

#[derive(Debug, Clone, Copy, clap::ValueEnum)]
enum Mechanism {
    Plain,
    #[value(name = "scram-sha-256")]
    ScramSha256,
    #[value(name = "scram-sha-512")]
    ScramSha512,
}

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Reaching Kafka")]
pub(super) struct Brokers {
    /// Connect through these brokers, with commas between them. You need not name all.
    #[arg(long, value_name = "HOST:PORT", required = true, value_delimiter = ',')]
    brokers: Vec<String>,
    /// Speak TLS to the brokers
    #[arg(long)]
    tls: bool,
    /// Trust the certificates in this PEM file instead of the system's
    #[arg(long, value_name = "FILE", requires = "tls")]
    tls_ca_file: Option<String>,
    /// Show the brokers this PEM certificate
    #[arg(long, value_name = "FILE", requires_all = ["tls", "tls_key"])]
    tls_cert: Option<String>,
    /// Read the key of --tls-cert from this file.
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<String>,
    /// Sign in with this SASL mechanism
    #[arg(long, value_name = "MECHANISM", ignore_case = true, requires_all = ["sasl_user", "sasl_password_file"])]
    sasl: Option<Mechanism>,
    /// Sign in as this user.
    #[arg(long, value_name = "NAME", requires = "sasl")]
    sasl_user: Option<String>,
    /// Read that user's password from this file.
    #[arg(long, value_name = "FILE", requires = "sasl")]
    sasl_password_file: Option<String>,
}

impl Brokers {
    /// Connects to the brokers. Each call reads the password and the certificates anew.
    pub(super) async fn connect(&self) -> Result<Kafka> {
        let mut security = match (self.sasl, &self.sasl_user, &self.sasl_password_file) {
            (Some(mechanism), Some(user), Some(path)) => {
                let text = std::fs::read_to_string(path).with_context(|| format!("cannot read {path}"))?;
                let password = text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']);
                ensure!(!password.is_empty(), "{path} holds no password");
                match mechanism {
                    Mechanism::Plain => AuthConfig::sasl_plain(user, password),
                    Mechanism::ScramSha256 => AuthConfig::sasl_scram_sha256(user, password),
                    Mechanism::ScramSha512 => AuthConfig::sasl_scram_sha512(user, password),
                }
            }
            _ => AuthConfig::plaintext(),
        };
        if self.tls {
            let mut tls = match &self.tls_ca_file {
                Some(path) => TlsConfig::new().with_ca_cert(path),
                None => TlsConfig::new().with_native_roots(),
            };
            if let Some((certificate, key)) = self.tls_cert.as_ref().zip(self.tls_key.as_ref()) {
                tls = tls.with_client_cert(certificate, key);
            }
            security = security.with_tls(tls);
        }
        let brokers = self.brokers.join(",");
        let builder = Kafka::builder(&brokers).client_id("deltafan-bridge").request_timeout(REQUEST_TIMEOUT);
        let connected = builder.allow_auto_create_topics(false).security(security).connect().await;
        connected.with_context(|| format!("cannot connect to Kafka at {brokers}"))
    }
}

/// A reader that sees no aborted transaction, and fails where it would otherwise skip records.
pub(super) async fn consumer(kafka: &Kafka) -> Result<Consumer> {
    let builder = kafka.consumer_without_group().auto_offset_reset(AutoOffsetReset::None).metrics_push(false);
    let builder = builder.isolation_level(IsolationLevel::ReadCommitted).enable_auto_commit(false);
    Ok(builder.max_poll_records(POLL_RECORDS).fetch_max_bytes(FETCH_BYTES).build().await?)
}

/// What the brokers say of a topic.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Layout {
    pub(super) partitions: i32,
    /// A topic that is made anew under the same name gets another id. Some brokers give no id.
    pub(super) id: Option<u128>,
}

pub(super) async fn layout_of(consumer: &Consumer, topic: &str) -> Result<Layout> {
    let metadata = consumer
        .fetch_metadata(Some(topic))
        .await
        .with_context(|| format!("cannot use the topic {topic}"))?;
    let found = metadata.topics.first().filter(|found| !found.partitions.is_empty());
    let found = found.ok_or_else(|| anyhow!("Kafka has no topic {topic}"))?;
    let id = u128::from_be_bytes(found.topic_id);
    Ok(Layout { partitions: found.partitions.len() as i32, id: (id != 0).then_some(id) })
}

/// The offsets that a partition holds.
pub(super) async fn offsets(consumer: &Consumer, topic: &str, partition: i32) -> Result<Range<u64>> {
    let (first, end) = consumer.fetch_watermarks(topic, partition).await?;
    Ok(u64::try_from(first)?..u64::try_from(end)?)
}

/// Whether a fault points to wrong flags, and not to brokers that are away.
pub(super) fn is_misconfiguration(error: &anyhow::Error) -> bool {
    error.downcast_ref::<KrafkaError>().is_none_or(|error| {
        matches!(
            error,
            KrafkaError::Auth { .. }
                | KrafkaError::Config { .. }
                | KrafkaError::UnknownTopic { .. }
                | KrafkaError::Broker {
                    code: ErrorCode::TopicAuthorizationFailed | ErrorCode::UnknownTopicOrPartition,
                    ..
                }
        )
    })
}
