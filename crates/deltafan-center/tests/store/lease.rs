//! Several centers on one PostgreSQL, and a PostgreSQL that fails.

use std::time::Duration;

use deltafan_center::store::{Storage, StorageSettings, StoreError};
use tokio::net::TcpListener;

use crate::proxy::{Fault, Proxy};
use crate::server::Postgres;
use crate::site::{Site, become_active, keys, put, refusal, soon};

const SHORT_LEASE: Duration = Duration::from_secs(2);

async fn through_proxy(site: &mut Site) -> (Proxy, StorageSettings) {
    let proxy = Proxy::to(site.server().address()).await;
    let postgres_url = Some(Postgres::url_of(&proxy.address.to_string()));
    (proxy, StorageSettings { postgres_url, ..site.settings.clone() })
}

#[tokio::test]
async fn standby_knows_the_active_center_and_takes_over_when_it_lets_go() {
    let site = Site::postgres().await;
    let (_first, first_term) = become_active(&site.settings).await;
    put(&first_term, "a", "").await.unwrap();
    let without_keys = StorageSettings { keys: None, ..site.second_center() };
    assert!(refusal(&without_keys).await.contains("give --keys"));

    let second = Storage::open(&site.second_center()).await.unwrap();
    let mut store_status = second.status();
    let let_go = async {
        store_status.wait_for(|now| now.active_url.as_deref() == Some("http://first")).await.unwrap();
        first_term.release().await;
    };
    let (second_term, ()) = soon(async { tokio::join!(second.campaign("http://second"), let_go) }).await;
    assert_eq!(keys(&second_term.unwrap()).await, "a");
    assert_eq!(store_status.borrow().active_url, None);
}

#[tokio::test]
async fn center_frozen_inside_a_transaction_is_replaced_and_its_commit_never_lands() {
    let mut site = Site::postgres().await;
    let (proxy, settings) = through_proxy(&mut site).await;
    let (_first, first_term) = become_active(&StorageSettings { lease: SHORT_LEASE, ..settings }).await;
    put(&first_term, "before", "").await.unwrap();
    proxy.at_next_commit(Fault::Freeze);
    let frozen = put(&first_term, "frozen", "");

    let (_second, second_term) = become_active(&site.second_center()).await;
    assert!(proxy.has_struck() && !first_term.is_current());
    put(&second_term, "second", "").await.unwrap();
    assert!(matches!(frozen.await, Err(StoreError::UnknownOutcome(_))));

    proxy.thaw();
    assert_eq!(put(&first_term, "late", "").await, Err(StoreError::LeaseLost));
    first_term.release().await;
    put(&second_term, "still", "").await.unwrap();
    assert_eq!(keys(&second_term).await, "before second still");
}

#[tokio::test]
async fn database_refuses_the_write_of_a_center_that_still_believes_in_its_lease() {
    let mut site = Site::postgres().await;
    let (_first, first_term) = become_active(&site.settings).await;
    put(&first_term, "before", "").await.unwrap();
    site.server().client().await.batch_execute("UPDATE deltafan_lease SET expires_at = now()").await.unwrap();
    let (_second, second_term) = become_active(&site.second_center()).await;

    assert!(first_term.is_current());
    assert_eq!(put(&first_term, "stale", "").await, Err(StoreError::LeaseLost));
    soon(first_term.ended()).await;
    assert_eq!(keys(&second_term).await, "before");
}

#[tokio::test]
async fn commit_whose_reply_is_lost_is_resolved_either_way() {
    let mut site = Site::postgres().await;
    let (proxy, settings) = through_proxy(&mut site).await;
    let (_storage, term) = become_active(&settings).await;

    proxy.at_next_commit(Fault::LoseReply);
    assert_eq!(put(&term, "happened", "").await, Ok(()));
    assert!(proxy.has_struck());
    proxy.at_next_commit(Fault::LoseCommit);
    assert!(matches!(put(&term, "did-not", "").await, Err(StoreError::Unavailable(_))));

    put(&term, "later", "").await.unwrap();
    assert_eq!(keys(&term).await, "happened later");
}

#[tokio::test]
async fn center_waits_for_a_database_that_is_down_and_outlives_its_restart() {
    let mut site = Site::postgres().await;
    site.server().crash();
    let storage = Storage::open(&site.settings).await.unwrap();
    assert!(!storage.status().borrow().store_up);
    let (term, ()) =
        soon(async { tokio::join!(storage.campaign("http://first"), site.server().start_again()) }).await;
    let term = term.unwrap();
    put(&term, "a", "").await.unwrap();

    site.server().crash();
    assert!(matches!(put(&term, "b", "").await, Err(StoreError::Unavailable(_))));
    assert!(!storage.status().borrow().store_up);
    site.server().start_again().await;
    put(&term, "c", "").await.unwrap();
    assert_eq!(keys(&term).await, "a c");
    assert!(storage.status().borrow().store_up);
}

#[tokio::test]
async fn center_finds_the_primary_among_its_hosts_and_notices_commits_lost_in_a_failover() {
    let mut site = Site::postgres().await;
    let replica = site.server().start_replica().await;
    let silent = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let hosts = format!("{},{},{}", silent.local_addr().unwrap(), replica.address(), site.server().address());
    site.settings.postgres_url = Some(Postgres::url_of(&hosts));
    let (storage, term) = become_active(&site.settings).await;
    put(&term, "copied", "").await.unwrap();
    let client = replica.client().await;
    soon(async {
        while !client.query("SELECT FROM deltafan_rows", &[]).await.is_ok_and(|rows| rows.len() == 1) {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    })
    .await;

    replica.as_superuser("SELECT pg_promote()").await;
    put(&term, "lost", "").await.unwrap();
    site.server().crash();
    let mut result = put(&term, "on top of the lost one", "").await;
    if matches!(result, Err(StoreError::Unavailable(_))) {
        // That write only found out that its connection was gone, so the next one reaches the new primary.
        result = put(&term, "on top of the lost one", "").await;
    }
    assert_eq!(result, Err(StoreError::LeaseLost));

    term.release().await;
    client.batch_execute("UPDATE deltafan_lease SET expires_at = now()").await.unwrap();
    assert_eq!(keys(&soon(storage.campaign("http://first")).await.unwrap()).await, "copied");
}
