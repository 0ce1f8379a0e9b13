//! Nacos clients that make the calls of the Java ones: told of a change, each reads it and lists its new MD5.

use std::future::poll_fn;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use h2::RecvStream;
use h2::client::SendRequest;
use md5::{Digest, Md5};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpSocket, TcpStream};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::wire::http::{self, Framing};

pub(super) const DATA_ID: &str = "app.properties";
const CONNECTING_AT_ONCE: u32 = 200;
/// A client checks a connection that has been quiet for this long.
const QUIET: Duration = Duration::from_secs(20);
const ROUND_DIGITS: usize = 8;

#[derive(Clone, Copy)]
pub(super) enum Protocol {
    Grpc,
    Http,
}

pub(super) struct Target {
    pub(super) protocol: Protocol,
    pub(super) http: SocketAddr,
    pub(super) grpc: SocketAddr,
    pub(super) group: &'static str,
    /// Without one, the clients do not log in.
    pub(super) password: Option<String>,
}

pub(super) fn value(round: u32, size_bytes: usize) -> String {
    format!("{round:0ROUND_DIGITS$}{}", "x".repeat(size_bytes - ROUND_DIGITS))
}

pub(super) struct Clients {
    target: Arc<Target>,
    size_bytes: usize,
    patience: Duration,
    tasks: JoinSet<Result<()>>,
    /// The round of each value that a client has newly read.
    reads: (mpsc::UnboundedSender<u32>, mpsc::UnboundedReceiver<u32>),
    /// How many clients have the present round's value.
    current: usize,
}

impl Clients {
    pub(super) fn new(target: Target, size_bytes: usize, patience: Duration) -> Self {
        let (tasks, reads) = (JoinSet::new(), mpsc::unbounded_channel());
        Self { target: Arc::new(target), size_bytes, patience, tasks, reads, current: 0 }
    }

    pub(super) async fn connect(&mut self, count: u32) -> Result<()> {
        for number in 0..count {
            if number >= CONNECTING_AT_ONCE {
                self.one_more_has(0).await?;
            }
            let (target, reads) = (Arc::clone(&self.target), self.reads.0.clone());
            let client = Client { number, target, size_bytes: self.size_bytes, reads, md5: String::new() };
            self.tasks.spawn(client.run());
        }
        Ok(())
    }

    pub(super) async fn all_have(&mut self, round: u32) -> Result<()> {
        while self.current < self.tasks.len() {
            self.one_more_has(round).await?;
        }
        self.current = 0;
        Ok(())
    }

    pub(super) async fn stop(mut self) {
        self.tasks.shutdown().await;
    }

    async fn one_more_has(&mut self, round: u32) -> Result<()> {
        tokio::select! {
            Some(ended) = self.tasks.join_next() => ended?.context("a client has stopped"),
            read = timeout(self.patience, self.reads.1.recv()) => {
                let read = read.with_context(|| format!("only {} clients have round {round}", self.current))?;
                ensure!(read == Some(round), "in round {round}, a client read the value of {read:?}");
                self.current += 1;
                Ok(())
            }
        }
    }
}

struct Client {
    number: u32,
    target: Arc<Target>,
    size_bytes: usize,
    reads: mpsc::UnboundedSender<u32>,
    md5: String,
}

impl Client {
    async fn run(mut self) -> Result<()> {
        let mut access_token = String::new();
        if let Some(password) = &self.target.password {
            let (mut tcp, form) =
                (self.dial(self.target.http).await?, format!("username=load&password={password}"));
            let login: Value =
                serde_json::from_str(&exchange(&mut tcp, "POST /nacos/v1/auth/login", &form).await?)?;
            access_token = login["accessToken"].as_str().context("no access token")?.to_owned();
        }
        match self.target.protocol {
            Protocol::Grpc => Box::pin(self.listen_over_grpc(&access_token)).await?,
            Protocol::Http => self.listen_over_http(&access_token).await?,
        }
        bail!("the server closed its connection")
    }

    /// From many source addresses, since closed connections keep their ports for a minute.
    async fn dial(&self, address: SocketAddr) -> Result<TcpStream> {
        let socket = TcpSocket::new_v4()?;
        socket.bind((Ipv4Addr::from_bits(0x7f02_0001 + self.number), 0).into())?;
        socket.set_nodelay(true)?;
        Ok(socket.connect(address).await?)
    }

    fn take(&mut self, content: &str) -> Result<()> {
        let round = content.get(..ROUND_DIGITS).and_then(|digits| digits.parse().ok());
        let round =
            round.filter(|round| content == value(*round, self.size_bytes)).context("a wrong value")?;
        let md5 = hex::encode(Md5::digest(content));
        if std::mem::replace(&mut self.md5, md5) != self.md5 {
            self.reads.send(round)?;
        }
        Ok(())
    }

    async fn listen_over_http(&mut self, access_token: &str) -> Result<()> {
        let (mut tcp, group) = (self.dial(self.target.http).await?, self.target.group);
        let listen = format!("POST /nacos/v1/cs/configs/listener?accessToken={access_token}");
        let read =
            format!("GET /nacos/v1/cs/configs?dataId={DATA_ID}&group={group}&accessToken={access_token}");
        loop {
            let form = format!("Listening-Configs={DATA_ID}%02{group}%02{}%01", self.md5);
            if !exchange(&mut tcp, &listen, &form).await?.trim().is_empty() {
                self.take(&exchange(&mut tcp, &read, "").await?)?;
            }
        }
    }

    async fn listen_over_grpc(&mut self, access_token: &str) -> Result<()> {
        let (calls, connection) = h2::client::handshake(self.dial(self.target.grpc).await?).await?;
        tokio::select! {
            ended = connection => Ok(ended?),
            ended = self.converse(calls, access_token) => ended,
        }
    }

    async fn converse(&mut self, calls: SendRequest<Bytes>, access_token: &str) -> Result<()> {
        let open = async |path: &str| {
            let request = http_request(path)?;
            anyhow::Ok(calls.clone().ready().await?.send_request(request, false)?)
        };
        let call = async |kind: &str, body: Value| {
            let (response, mut stream) = open("Request/request").await?;
            stream.send_data(frame(kind, access_token, &body), true)?;
            let mut response = response.await?.into_body();
            let (_, reply) = next_message(&mut response, &mut Vec::new()).await?;
            response.trailers().await?;
            anyhow::Ok(reply)
        };
        call("ServerCheckRequest", json!({})).await?;
        let (pushes, mut stream) = open("BiRequestStream/requestBiStream").await?;
        let setup =
            json!({"clientVersion": "load", "tenant": "", "labels": {"source": "sdk", "module": "config"}});
        stream.send_data(frame("ConnectionSetupRequest", "", &setup), false)?;
        let (mut pushes, mut unread) = (pushes.await?.into_body(), Vec::new());
        let (config, mut must_list) =
            (json!({"dataId": DATA_ID, "group": self.target.group, "tenant": ""}), true);
        loop {
            while must_list {
                let mut listed = config.clone();
                listed["md5"] = json!(self.md5);
                let reply = call(
                    "ConfigBatchListenRequest",
                    json!({"listen": true, "configListenContexts": [listed]}),
                );
                let reply = reply.await?;
                // The server has yet to register the connection, or to fetch the channel.
                if reply["errorCode"] == 301 || reply["errorCode"] == 503 {
                    tokio::time::sleep(Duration::from_millis(100)).await;
                    continue;
                }
                must_list =
                    !reply["changedConfigs"].as_array().with_context(|| reply.to_string())?.is_empty();
                if must_list {
                    let reply = call("ConfigQueryRequest", config.clone()).await?;
                    self.take(reply["content"].as_str().with_context(|| reply.to_string())?)?;
                }
            }
            let Ok(pushed) = timeout(QUIET, next_message(&mut pushes, &mut unread)).await else {
                call("HealthCheckRequest", json!({})).await?;
                continue;
            };
            let (kind, push) = pushed?;
            let reply = json!({"resultCode": 200, "errorCode": 0, "requestId": push["requestId"]});
            stream.send_data(frame(&kind.replace("Request", "Response"), "", &reply), false)?;
            must_list = kind == "ConfigChangeNotifyRequest";
        }
    }
}

/// One HTTP request, and the body of its response, which must be a 200.
async fn exchange(tcp: &mut TcpStream, call: &str, form: &str) -> Result<String> {
    let request = format!(
        "{call} HTTP/1.1\r\nHost: nacos\r\nLong-Pulling-Timeout: 30000\r\n\
         Content-Type: application/x-www-form-urlencoded\r\nContent-Length: {}\r\n\r\n{form}",
        form.len()
    );
    tcp.write_all(request.as_bytes()).await?;
    let mut input = Vec::new();
    loop {
        input.reserve(1024);
        ensure!(tcp.read_buf(&mut input).await? > 0, "the server closed its connection");
        let Some(head) = http::parse_head(&input)? else { continue };
        let Framing::Length(length) = head.framing else { bail!("a response has no length") };
        if let Some(body) = input.get(head.size_bytes..head.size_bytes + length) {
            let body = String::from_utf8_lossy(body).into_owned();
            ensure!(head.status == 200, "the server responded {}: {body}", head.status);
            return Ok(body);
        }
    }
}

fn http_request(path: &str) -> Result<::http::Request<()>> {
    let request = ::http::Request::post(format!("http://nacos/{path}"));
    Ok(request.header("content-type", "application/grpc").header("te", "trailers").body(())?)
}

fn frame(kind: &str, access_token: &str, body: &Value) -> Bytes {
    let field = |number: u8, bytes: &[u8]| {
        let mut field = vec![number << 3 | 2];
        leb128::write::unsigned(&mut field, bytes.len() as u64).expect("a vector takes any write");
        [&field, bytes].concat()
    };
    let header = [field(1, b"accessToken"), field(2, access_token.as_bytes())].concat();
    let metadata = [field(3, kind.as_bytes()), field(7, &header)].concat();
    let payload = [field(2, &metadata), field(3, &field(2, body.to_string().as_bytes()))].concat();
    [&[0][..], &(payload.len() as u32).to_be_bytes(), &payload].concat().into()
}

/// The type and the body of a stream's next message. Cancel-safe.
async fn next_message(stream: &mut RecvStream, unread: &mut Vec<u8>) -> Result<(String, Value)> {
    loop {
        if let Some([_, length @ ..]) = unread.first_chunk::<5>().copied()
            && let Some(payload) = unread.get(5..5 + u32::from_be_bytes(length) as usize)
        {
            let kind = String::from_utf8(field(field(payload, 2)?, 3)?.to_vec())?;
            let body = serde_json::from_slice(field(field(payload, 3)?, 2)?)?;
            *unread = unread[5 + payload.len()..].to_vec();
            return Ok((kind, body));
        }
        let piece = poll_fn(|context| stream.poll_data(context)).await.context("a stream has ended")??;
        stream.flow_control().release_capacity(piece.len())?;
        unread.extend(piece);
    }
}

/// Every field of these messages has a length.
fn field(mut message: &[u8], wanted: u64) -> Result<&[u8]> {
    loop {
        let (tag, length) = (leb128::read::unsigned(&mut message)?, leb128::read::unsigned(&mut message)?);
        let bytes = message.split_off(..length as usize).context("a field is cut short")?;
        if tag >> 3 == wanted {
            return Ok(bytes);
        }
    }
}
