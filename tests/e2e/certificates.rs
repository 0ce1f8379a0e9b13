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
