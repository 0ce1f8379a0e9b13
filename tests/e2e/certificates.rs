//! Certificates made by hand with `openssl` are judged as curl and libpq judge them.

use deltafan_center::postgres::Database;
use tempfile::TempDir;

use crate::fleet::*;

/// Runs a shell script in a new directory. There, `request ARGS` is `openssl req` with a new key.
async fn openssl(script: &str) -> TempDir {
    let dir = TempDir::new().unwrap();
    let request =
        r#"request() { openssl req -nodes -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 "$@"; }"#;
    let mut shell = tool("sh", &["-ec", &format!("{request}\n{script}")]);
    shell.current_dir(dir.path());
    Run::of(shell).await.ok();
    dir
}

/// The recipe in PostgreSQL's manual. Before OpenSSL 3.2 it gives a certificate of version 1 unasked.
const POSTGRESQL_RECIPE: &str = r#"
    request -x509 -subj /CN=root -keyout root.key -out root.pem
    request -x509 -subj /CN=root -keyout other.key -out other.pem
    openssl req -new -nodes -newkey rsa:2048 -subj /CN=db.example -keyout key.pem -out csr.pem
    if openssl req -help 2>&1 | grep -q x509v1; then
        openssl req -x509v1 -config /dev/null -in csr.pem -CA root.pem -CAkey root.key -out cert.pem
    else
        openssl x509 -req -in csr.pem -CA root.pem -CAkey root.key -CAcreateserial -out cert.pem
    fi
    openssl x509 -in cert.pem -text | grep 'Version: 1'"#;

#[tokio::test]
async fn database_with_a_version_1_certificate_is_judged_as_libpq_judges_it() {
    let (dir, mut postgres) = (openssl(POSTGRESQL_RECIPE).await, Postgres::start().await);
    let read = |name| std::fs::read_to_string(dir.path().join(name)).unwrap();
    postgres.require_tls(&read("cert.pem"), &read("key.pem")).await;
    for newest in ["TLSv1.3", "TLSv1.2"] {
        postgres.as_superuser(&format!("ALTER SYSTEM SET ssl_max_protocol_version = '{newest}'")).await;
        postgres.crash();
        postgres.start_again().await;
        for (host, options, is_good) in [
            ("db.example", "sslmode=require", true),
            ("db.example", "sslmode=prefer", true),
            ("db.example", "sslmode=verify-full&sslrootcert={dir}/root.pem", true),
            ("db2.example", "sslmode=verify-ca&sslrootcert={dir}/root.pem", true),
            ("db2.example", "sslmode=verify-full&sslrootcert={dir}/root.pem", false),
            ("db.example", "sslmode=require&sslrootcert={dir}/other.pem", false),
            ("db.example", "sslmode=verify-full", false),
        ] {
            let options = options.replace("{dir}", dir.path().to_str().unwrap());
            let url = Postgres::url_of(&format!("{host}:{}", postgres.port));
            let url = format!("{url}?hostaddr={}&{options}", postgres.host);
            let fault = Database::from_url(&url).unwrap().connect().await.err();
            assert_eq!((fault.is_none(), postgres.admits_psql(&url)), (is_good, is_good), "{url}: {fault:?}");
        }
    }
}

/// Each `NAME.pem` has its key in `NAME.key`.
const BY_HAND: &str = r#"
    make() { name=$1; shift; request -x509 -keyout $name.key -out $name.pem "$@"; }
    make plain -subj /CN=localhost
    make named -subj /CN=any -addext subjectAltName=DNS:localhost
    make misnamed -subj /CN=localhost -addext subjectAltName=DNS:other.example
    make other -subj /CN=other.example
    make client -subj /CN=localhost -addext extendedKeyUsage=clientAuth
    make root -subj /CN=root
    make twin -subj /CN=root
    make issued -subj /CN=localhost -CA root.pem -CAkey root.key
    make narrow -subj /CN=narrow -addext 'nameConstraints=critical,permitted;DNS:example.com'
    make outside -subj /CN=localhost -addext subjectAltName=DNS:localhost -CA narrow.pem -CAkey narrow.key
    printf 'basicConstraints=CA:FALSE\nsubjectKeyIdentifier=hash\n' > leaf.ext
    request -new -subj /CN=leaf -keyout leaf.key |
        openssl x509 -req -extfile leaf.ext -CA root.pem -CAkey root.key -out leaf.pem
    make forged -subj /CN=localhost -CA leaf.pem -CAkey leaf.key
    faketime '1 year ago' openssl req -x509 -key plain.key -subj /CN=localhost -days 1 -out expired.pem
    cp plain.key expired.key"#;

#[tokio::test]
async fn ca_file_accepts_what_curl_accepts() {
    let (dir, fleet) = (openssl(BY_HAND).await, Fleet::start(1).await);
    fleet.put("conf", "a", "1").await;
    let file = |name: &str, kind: &str| format!("{}/{name}.{kind}", dir.path().display());
    for (own, trusted, is_good) in [
        ("plain", "plain", true),
        ("named", "named", true),
        ("issued", "root", true),
        ("plain", "named", false),
        ("misnamed", "misnamed", false),
        ("other", "other", false),
        ("client", "client", false),
        ("expired", "expired", false),
        ("issued", "twin", false),
        ("outside", "narrow", false),
        ("forged", "leaf", false),
    ] {
        let (center, relay) = (fleet.center.url(), fleet.relays[0].url());
        let front = Nginx::start(&format!(
            "server {{ listen {{listen}} ssl; ssl_certificate {}; ssl_certificate_key {};
                 location / {{ proxy_pass {center}; }} location /relay/ {{ proxy_pass {relay}/; }} }}",
            file(own, "pem"),
            file(own, "key"),
        ))
        .await;
        let (url, ca_file) = (format!("https://localhost:{}", front.port), file(trusted, "pem"));
        let curl = ["--noproxy", "*", "--cacert", &ca_file, &format!("{url}/healthz")];
        Run::of(tool("curl", &curl)).await.exits(if is_good { 0 } else { 60 });
        let run = fleet.cli(&["channels", "--url", &url, "--ca-file", &ca_file, "--retry-for", "1ms"]).await;
        if is_good {
            run.ok().says("conf");
            let flags = ["--relay", &format!("{url}/relay"), "--ca-file", &ca_file, "--transport", "pull"];
            let _agent = fleet.agent(&[], own, "conf", &flags);
            eventually("the agent has the file", async || fleet.dir().join(own).join("a").exists()).await;
        } else {
            run.exits(1).says("invalid peer certificate").says("--ca-file");
        }
    }
}

#[tokio::test]
async fn rust_client_gets_a_websocket_through_a_front_that_prefers_http_2() {
    let fleet = Fleet::start(1).await;
    fleet.put("conf", "a", "1").await;
    let Certificate { cert_file, key_file, ca_file, .. } = Certificate::issue(&fleet.dir().join("front"));
    let front = Nginx::start(&format!(
        "server {{ listen {{listen}} ssl http2; ssl_certificate {cert_file}; ssl_certificate_key {key_file};
             location / {{
                 proxy_pass {};
                 proxy_http_version 1.1;
                 proxy_set_header Upgrade $http_upgrade;
                 proxy_set_header Connection upgrade;
             }} }}",
        fleet.relays[0].url(),
    ))
    .await;
    let url = format!("https://localhost:{}", front.port);
    let health = format!("{url}/healthz");
    let curl = ["--noproxy", "*", "--cacert", &ca_file, "-w", " over HTTP/%{http_version}", &health];
    Run::of(tool("curl", &curl)).await.ok().says("over HTTP/2");
    let _agent = fleet.agent(
        &[],
        "edge",
        "conf",
        &["--relay", &url, "--ca-file", &ca_file, "--transport", "websocket"],
    );
    fleet.status_becomes("conf", serde_json::json!({"acked": 1})).await;
}
