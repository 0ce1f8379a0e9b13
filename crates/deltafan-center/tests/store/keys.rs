//! The root secret, the first tokens and the generations of the signing key.

use std::fs;
use std::time::SystemTime;

use deltafan_center::key_ring::KeyRing;
use deltafan_center::keys;
use deltafan_core::Role;
use deltafan_server::token::Verifier;

use crate::site::{Site, become_active, refusal, start_and_stop};

#[tokio::test]
async fn tokens_from_init_work_on_a_center_that_never_saw_them() {
    let mut site = Site::sqlite().await;
    let made = keys::init(&site.path("keys")).unwrap();
    site.settings.keys = Some(site.path("keys"));
    let (storage, term) = become_active(&site.settings).await;

    let verifier = Verifier::default();
    verifier.replace(KeyRing::load(storage.secret(), &*term.store()).await.unwrap().update_keys(), []);
    let claims = [made.admin_token_file, made.relay_token_file].map(|file| {
        let token = fs::read_to_string(file).unwrap();
        (*verifier.verify(Some(token.trim()), SystemTime::now()).unwrap()).clone()
    });
    let [admin, relay] = &claims;
    assert_eq!(admin.role, Role::Admin);
    assert_eq!(relay.role, Role::Relay);
    assert_eq!(relay.ca_der().unwrap(), storage.secret().link_identity().ca_der());
    assert_eq!(storage.secret().first_tokens(), claims);
}

#[test]
fn init_never_replaces_keys() {
    let dir = tempfile::tempdir().unwrap();
    keys::init(dir.path()).unwrap();
    let before = ["root.key", "admin.token"].map(|name| fs::read(dir.path().join(name)).unwrap());
    assert!(keys::init(dir.path()).unwrap_err().to_string().contains("already holds keys"));
    assert_eq!(["root.key", "admin.token"].map(|name| fs::read(dir.path().join(name)).unwrap()), before);
}

#[tokio::test]
async fn generations_are_the_stores_to_remember() {
    let site = Site::sqlite().await;
    let (storage, term) = become_active(&site.settings).await;
    let load = async || KeyRing::load(storage.secret(), &*term.store()).await.unwrap();
    let first = load().await.signer().update_key();

    let rotated = load().await.rotate();
    let second = rotated.signer().update_key();
    assert_ne!(first, second);
    term.store().commit(rotated.to_batch()).await.unwrap();
    assert_eq!(load().await.update_keys(), [first, second]);

    term.store().commit(rotated.retire().to_batch()).await.unwrap();
    assert_eq!(load().await.update_keys(), [second]);
    assert_eq!(load().await.rotate().generations()[1].number, 2);
}

#[tokio::test]
async fn key_file_survives_an_editor_but_not_a_newer_format() {
    let site = Site::sqlite().await;
    start_and_stop(&site.settings).await;
    let path = site.path("data/keys/root.key");
    let text = fs::read_to_string(&path).unwrap();

    fs::write(&path, format!("\u{feff}{}\r\n", text.replace('\n', "\r\n"))).unwrap();
    start_and_stop(&site.settings).await;
    fs::write(&path, text.replace("\"format\": 1", "\"format\": 2")).unwrap();
    assert!(refusal(&site.settings).await.contains("format 2, which is newer"));
}
