use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use axum::{Router, routing::get};
use clap::Parser;
use deltafan_server::{HttpError, Listener, ServeLimits, ServerFlags, reloading_tls_config, serve};
use rustls::pki_types::CertificateDer;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::{TlsConnector, client::TlsStream};
use tokio_util::sync::CancellationToken;

const PATIENCE: Duration = Duration::from_secs(20);
const LIMITS: ServeLimits = ServeLimits { max_connections: 100, head_timeout: PATIENCE, drain: PATIENCE };

fn flags(arguments: &[&str]) -> ServerFlags {
    #[derive(Parser)]
    struct Config {
        #[command(flatten)]
        server: ServerFlags,
    }
    Config::parse_from(["server"].iter().chain(arguments)).server
}

fn listen() -> Listener {
    Listener::bind("127.0.0.1:0".parse().unwrap(), &flags(&[])).unwrap()
}

fn start(tls: Option<Arc<rustls::ServerConfig>>, limits: ServeLimits) -> SocketAddr {
    let listener = listen();
    let address = listener.address();
    let router = Router::new().route("/", get(async || HttpError::conflict("taken", "it is \"taken\"")));
    tokio::spawn(serve(listener, tls, router, limits, CancellationToken::new()));
    address
}

/// The response to `GET /`, or nothing if the connection is closed first.
async fn ask(stream: &mut (impl AsyncRead + AsyncWrite + Unpin)) -> String {
    let _ = stream.write_all(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n").await;
    let mut response = Vec::new();
    while !response.ends_with(b"}}") && stream.read_buf(&mut response).await.is_ok_and(|read| read > 0) {}
    String::from_utf8(response).unwrap()
}

fn issue_certificate(dir: &Path) -> CertificateDer<'static> {
    let issued = rcgen::generate_simple_self_signed(["localhost".into()]).unwrap();
    std::fs::write(dir.join("cert.pem"), format!("\u{feff}{}", issued.cert.pem().replace('\n', "\r\n")))
        .unwrap();
    std::fs::write(dir.join("key.pem"), issued.signing_key.serialize_pem()).unwrap();
    issued.cert.der().clone()
}

async fn connect_trusting(
    address: SocketAddr,
    root: &CertificateDer<'static>,
) -> Option<TlsStream<TcpStream>> {
    let mut roots = rustls::RootCertStore::empty();
    roots.add(root.clone()).unwrap();
    let config =
        rustls::ClientConfig::builder_with_provider(Arc::new(rustls::crypto::aws_lc_rs::default_provider()))
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(roots)
            .with_no_client_auth();
    let stream = TcpStream::connect(address).await.unwrap();
    TlsConnector::from(Arc::new(config)).connect("localhost".try_into().unwrap(), stream).await.ok()
}

#[tokio::test]
async fn plain_listener_beyond_loopback_is_refused() {
    let error = Listener::bind("0.0.0.0:0".parse().unwrap(), &flags(&[])).unwrap_err();
    assert!(error.to_string().contains("--behind-proxy"));
}

#[tokio::test]
async fn renewed_certificate_reaches_new_connections_and_drops_none() {
    let dir = tempfile::tempdir().unwrap();
    let first = issue_certificate(dir.path());
    let tls = reloading_tls_config(&dir.path().join("cert.pem"), &dir.path().join("key.pem")).unwrap();
    let address = start(Some(tls), LIMITS);
    let mut old = connect_trusting(address, &first).await.unwrap();

    let second = issue_certificate(dir.path());
    let renewed = async {
        while connect_trusting(address, &second).await.is_none() {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    };
    timeout(PATIENCE, renewed).await.unwrap();
    assert!(ask(&mut old).await.ends_with(r#"{"error":{"code":"taken","message":"it is \"taken\""}}"#));
}

#[tokio::test]
async fn certificate_with_another_key_is_refused() {
    let one = tempfile::tempdir().unwrap();
    let other = tempfile::tempdir().unwrap();
    issue_certificate(one.path());
    issue_certificate(other.path());
    let error =
        reloading_tls_config(&one.path().join("cert.pem"), &other.path().join("key.pem")).unwrap_err();
    assert!(error.to_string().contains("cannot use the certificate"), "{error}");
}

#[tokio::test]
async fn silent_client_is_closed_before_or_after_the_handshake() {
    let dir = tempfile::tempdir().unwrap();
    issue_certificate(dir.path());
    let tls = reloading_tls_config(&dir.path().join("cert.pem"), &dir.path().join("key.pem")).unwrap();
    for tls in [None, Some(tls)] {
        let address = start(tls, ServeLimits { head_timeout: Duration::from_millis(50), ..LIMITS });
        let mut silent = TcpStream::connect(address).await.unwrap();
        timeout(PATIENCE, silent.read_to_end(&mut Vec::new())).await.unwrap().unwrap();
    }
}

#[tokio::test]
async fn at_the_limit_a_silent_connection_gives_way_and_a_busy_one_does_not() {
    let listener = listen();
    let address = listener.address();
    let entered = CancellationToken::new();
    let enter = entered.clone();
    let hold = async move || {
        enter.cancel();
        std::future::pending::<()>().await
    };
    let limits = ServeLimits { max_connections: 1, head_timeout: Duration::from_secs(3600), ..LIMITS };
    tokio::spawn(serve(
        listener,
        None,
        Router::new().route("/", get(hold)),
        limits,
        CancellationToken::new(),
    ));

    let mut silent = TcpStream::connect(address).await.unwrap();
    let mut busy = TcpStream::connect(address).await.unwrap();
    busy.write_all(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n").await.unwrap();
    let checks = async {
        entered.cancelled().await;
        assert_eq!(silent.read(&mut [0]).await.unwrap(), 0);
        assert_eq!(ask(&mut TcpStream::connect(address).await.unwrap()).await, "");
    };
    tokio::time::timeout(PATIENCE, checks).await.unwrap();
}

#[tokio::test]
async fn shutdown_lets_a_request_in_progress_finish() {
    let listener = listen();
    let shutdown = CancellationToken::new();
    let mut client = TcpStream::connect(listener.address()).await.unwrap();
    let trigger = shutdown.clone();
    let router = Router::new().route(
        "/",
        get(async move || {
            trigger.cancel();
            tokio::task::yield_now().await;
            "done"
        }),
    );
    let (response, ()) = tokio::join!(ask(&mut client), serve(listener, None, router, LIMITS, shutdown));
    assert!(response.ends_with("done"), "{response}");
}
