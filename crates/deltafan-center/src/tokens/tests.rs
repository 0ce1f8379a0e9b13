//! Calls that take many commits, on a store that fails part of the way.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use deltafan_api::{ErrorCode, TokenRequest, TokensQuery};
use deltafan_core::Role;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, ready};
use parking_lot::Mutex;

use super::{TokenSettings, Tokens};
use crate::key_ring::KeyRing;
use crate::keys::RootSecret;
use crate::new_event::Actor;
use crate::store::{Batch, MemoryRows, Page, Scan, Store, StoreError, Table};

#[derive(Default)]
struct FailingStore {
    rows: Mutex<MemoryRows>,
    /// How many more commits succeed. With `None`, all do.
    commits_left: Mutex<Option<usize>>,
}

impl Store for FailingStore {
    fn commit(&self, batch: Batch) -> BoxFuture<'static, Result<(), StoreError>> {
        match &mut *self.commits_left.lock() {
            Some(0) => return ready(Err(StoreError::Unavailable("the disk is full".into()))).boxed(),
            Some(left) => *left -= 1,
            None => {}
        }
        self.rows.lock().apply(&batch);
        ready(Ok(())).boxed()
    }

    fn get(
        &self,
        table: Table,
        scope: &str,
        key: &[u8],
    ) -> BoxFuture<'static, Result<Option<Bytes>, StoreError>> {
        ready(Ok(self.rows.lock().get(table, scope, key))).boxed()
    }

    fn scan(&self, scan: Scan) -> BoxFuture<'static, Result<Page, StoreError>> {
        ready(Ok(self.rows.lock().scan(scan))).boxed()
    }
}

async fn load(secret: &RootSecret, store: &Arc<FailingStore>) -> Arc<Tokens> {
    let settings = TokenSettings {
        max_records: 2000,
        max_revoked: 0,
        keep_expired: Duration::from_secs(60),
        enrolments_per_second: 1,
        forget_ephemeral_after: Duration::ZERO,
    };
    let ring = KeyRing::load(secret, &**store).await.unwrap();
    Arc::new(Tokens::load(secret, ring, store.clone(), settings).await.unwrap())
}

fn admin() -> Actor {
    Actor { name: "admin".into(), id: None }
}

fn viewers(count: usize) -> Vec<TokenRequest> {
    vec![TokenRequest::new(Role::Viewer); count]
}

#[tokio::test]
async fn records_of_a_failed_bulk_are_hidden_and_then_removed_even_after_a_crash() {
    for crashes in [false, true] {
        let secret = RootSecret::generate(&[]).unwrap();
        let store = Arc::<FailingStore>::default();
        let mut tokens = load(&secret, &store).await;
        tokens.issue(viewers(2), &admin()).await.unwrap();
        let before = store.rows.lock().clone();
        *store.commits_left.lock() = Some(2);
        assert_eq!(tokens.issue(viewers(600), &admin()).await.unwrap_err().code, ErrorCode::Unavailable);
        assert!(*store.rows.lock() != before);

        *store.commits_left.lock() = None;
        if crashes {
            tokens = load(&secret, &store).await;
        }
        assert_eq!(tokens.list(TokensQuery::default()).await.unwrap().tokens.len(), 2);
        assert_eq!(tokens.generations().await.unwrap().generations[0].live_tokens, 2);
        tokens.sweep().await.unwrap();
        assert!(*store.rows.lock() == before);
    }
}

#[tokio::test]
async fn a_revocation_that_fails_part_of_the_way_says_so_and_can_be_repeated() {
    let secret = RootSecret::generate(&[]).unwrap();
    let store = Arc::<FailingStore>::default();
    let tokens = load(&secret, &store).await;
    let issued = tokens.issue(viewers(1200), &admin()).await.unwrap();
    // With no room for unrecorded ids, the call is refused unless the record of every one is found.
    let ids: Vec<_> = issued.iter().step_by(3).map(|token| token.id.clone()).collect();
    let refused = |tokens: &Tokens| {
        issued
            .iter()
            .filter(|token| tokens.verifier().verify(Some(&token.token), SystemTime::now()).is_err())
            .count()
    };
    *store.commits_left.lock() = Some(1);
    assert_eq!(
        Arc::clone(&tokens).revoke(ids.clone(), admin()).await.unwrap_err().code,
        ErrorCode::OutcomeUnknown
    );
    assert!((1..400).contains(&refused(&tokens)));
    assert_eq!(refused(&tokens), refused(&*load(&secret, &store).await));

    *store.commits_left.lock() = None;
    Arc::clone(&tokens).revoke(ids, admin()).await.unwrap();
    assert_eq!(refused(&tokens), 400);
}
