//! A PostgreSQL server's certificate is checked exactly as far as the URL asks.

use std::fs;

use deltafan_center::postgres::Database;
use deltafan_center::store::StorageSettings;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

use crate::site::{Site, become_active, put, refusal};

fn authority(names: &[String]) -> CertifiedIssuer<'static, KeyPair> {
    let mut params = CertificateParams::new(names).unwrap();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap()
}

#[tokio::test]
async fn each_sslmode_checks_as_much_as_it_says() {
    let mut site = Site::postgres().await;
    let ca = authority(&[]);
    let key = KeyPair::generate().unwrap();
    let leaf = CertificateParams::new(["db.example".to_owned()]).unwrap().signed_by(&key, &ca).unwrap();
    fs::write(site.path("ca.pem"), ca.pem()).unwrap();
    fs::write(site.path("other.pem"), authority(&[]).pem()).unwrap();
    let [right, wrong] =
        ["ca.pem", "other.pem"].map(|name| format!("sslrootcert={}", site.path(name).display()));
    let server = site.server();
    server.require_tls(&leaf.pem(), &key.serialize_pem()).await;
    let by_address = server.url();
    let by_name =
        format!("postgres://deltafan:hunter2@db.example:{}/deltafan?hostaddr={}", server.port, server.host);

    for (url, fault) in [
        (by_address.clone(), None),
        (format!("{by_address}?sslmode=require"), None),
        (format!("{by_address}?sslmode=verify-ca&{right}"), None),
        (format!("{by_name}&sslmode=verify-full&{right}"), None),
        (format!("{by_address}?sslmode=disable"), Some("no encryption")),
        (format!("{by_address}?sslmode=require&{wrong}"), Some("invalid peer certificate")),
        (format!("{by_address}?sslmode=verify-ca&{wrong}"), Some("invalid peer certificate")),
        (format!("{by_address}?sslmode=verify-full&{right}"), Some("not valid for name")),
        (format!("{by_address}?sslrootcert=system"), Some("invalid peer certificate")),
        (by_name.clone(), Some("invalid peer certificate")),
        (by_address.replace("hunter2", "hunter3"), Some("password authentication failed")),
    ] {
        let settings = StorageSettings { postgres_url: Some(url.clone()), ..site.settings.clone() };
        if let Some(fault) = fault {
            let refusal = refusal(&settings).await;
            assert!(refusal.contains(fault) && !refusal.contains("hunter"), "{url}: {refusal}");
        } else {
            let (_storage, term) = become_active(&settings).await;
            put(&term, "key", "value").await.unwrap();
            term.release().await;
        }
    }
}

#[tokio::test]
async fn server_without_tls_is_refused_until_it_has_the_self_signed_certificate_named() {
    let mut site = Site::postgres().await;
    let own = authority(&[site.server().host.to_string()]);
    fs::write(site.path("server.pem"), own.pem()).unwrap();
    let url = format!("{}?sslrootcert={}", site.server().url(), site.path("server.pem").display());
    let database = Database::from_url(&url).unwrap();
    assert!(database.connect().await.err().unwrap().to_string().contains("does not support TLS"));

    site.server().require_tls(&own.pem(), &own.key().serialize_pem()).await;
    database.connect().await.unwrap();
}

#[tokio::test]
async fn client_certificate_is_shown_to_a_server_that_asks_for_one() {
    let mut site = Site::postgres().await;
    let ca = authority(&[]);
    let key = KeyPair::generate().unwrap();
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, "deltafan");
    fs::write(site.path("cert.pem"), params.signed_by(&key, &ca).unwrap().pem()).unwrap();
    fs::write(site.path("key.pem"), key.serialize_pem()).unwrap();
    let options =
        format!("sslcert={}&sslkey={}", site.path("cert.pem").display(), site.path("key.pem").display());
    let server = site.server();
    server.require_tls(&ca.pem(), &ca.key().serialize_pem()).await;
    server.require_client_certificate(&ca.pem()).await;

    let without = Database::from_url(&server.url()).unwrap().connect().await.err().unwrap();
    assert!(without.to_string().contains("client certificate"), "{without}");
    Database::from_url(&format!("{}?{options}", server.url())).unwrap().connect().await.unwrap();
}

#[test]
fn bad_url_is_refused_without_showing_its_password() {
    for (url, cause) in [
        ("mysql://u:hunter2@localhost/d", "write it as postgres://"),
        ("postgres://u:hunter2@localhost:port/d", "port"),
        ("postgres://u:hunter2@/d", "no host"),
        ("postgres://u:hunter2@localhost/d?sslmode=strict", "not \"strict\""),
        ("postgres://u:hunter2@localhost/d?sslmod=require", "sslmod"),
        ("postgres://u:hunter2@localhost/d?sslmode=verify-ca", "needs sslrootcert"),
        ("postgres://u:hunter2@localhost/d?sslrootcert=system&sslmode=require", "use sslmode=verify-full"),
        ("postgres://u:hunter2@localhost/d?sslmode=prefer&sslrootcert=system", "use sslmode=verify-full"),
        ("postgres://u:hunter2@localhost/d?sslrootcert=/no/such/file", "/no/such/file"),
    ] {
        let error = Database::from_url(url).err().unwrap().to_string();
        assert!(error.contains(cause) && !error.contains("hunter2"), "{url}: {error}");
    }
}
