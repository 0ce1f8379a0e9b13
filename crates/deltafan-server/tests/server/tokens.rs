use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use deltafan_core::{Role, SigningKey};
use deltafan_server::token::{Claims, Signer, TokenError, Verifier, bearer};

fn at(seconds: u64) -> SystemTime {
    UNIX_EPOCH + Duration::from_secs(seconds)
}

/// A signer, a verifier that trusts it, and the claims of an edge's token.
struct Center {
    signer: Signer,
    verifier: Verifier,
    claims: Claims,
}

fn center() -> Center {
    let signer = Signer::new(&SigningKey::from_seed(&[1; 32]));
    let verifier = Verifier::default();
    verifier.replace(vec![signer.update_key()], []);
    let claims = Claims::new("one".into(), Role::Edge, signer.update_key(), at(100));
    Center { signer, verifier, claims }
}

#[test]
fn token_works_until_the_second_it_expires() {
    let Center { signer, verifier, claims } = center();
    let claims =
        Claims { expires_at: Some(200), labels: "env=prod".parse().unwrap(), ..claims }.with_ca(b"der");
    let token = signer.sign(&claims);
    assert_eq!(*verifier.verify(Some(&token), at(199)).unwrap(), claims);
    assert_eq!(verifier.verify(Some(&token), at(200)), Err(TokenError::Expired));
    assert_eq!(Claims::unverified(&token).unwrap().ca_der().unwrap(), b"der");
}

#[test]
fn shared_token_is_verified_once_yet_revocation_and_retirement_reach_it() {
    let Center { signer, verifier, claims } = center();
    let token = signer.sign(&claims);
    let first = verifier.verify(Some(&token), at(100)).unwrap();
    assert!(Arc::ptr_eq(&first, &verifier.verify(Some(&token), at(100)).unwrap()));

    verifier.replace(vec![signer.update_key()], ["one".to_owned()]);
    assert_eq!(verifier.verify(Some(&token), at(100)), Err(TokenError::Revoked));
    verifier.replace(vec![SigningKey::from_seed(&[2; 32]).update_key()], []);
    assert_eq!(verifier.verify(Some(&token), at(100)), Err(TokenError::UnknownKey));
}

#[test]
fn missing_altered_and_foreign_tokens_are_told_apart() {
    let Center { signer, verifier, claims } = center();
    let token = signer.sign(&claims);
    let as_admin = signer.sign(&Claims { role: Role::Admin, ..claims.clone() });
    let (admin_body, _) = as_admin.rsplit_once('.').unwrap();
    let (_, own_signature) = token.rsplit_once('.').unwrap();
    let foreign = Signer::new(&SigningKey::from_seed(&[2; 32])).sign(&claims);

    let error = |token: Option<&str>| verifier.verify(token, at(100)).unwrap_err();
    assert_eq!(error(None), TokenError::Missing);
    assert_eq!(error(Some("")), TokenError::Missing);
    assert_eq!(error(Some("a.b.c")), TokenError::Invalid);
    assert_eq!(error(Some(&format!("{admin_body}.{own_signature}"))), TokenError::Invalid);
    assert_eq!(error(Some(&format!("{admin_body}."))), TokenError::Invalid);
    assert_eq!(error(Some(&foreign)), TokenError::UnknownKey);
}

#[test]
fn scope_is_the_tokens_role_channels_and_edge() {
    let unscoped = center().claims;
    let channels = vec!["device.{edge}".parse().unwrap()];
    let claims = Claims { edge: Some("e1".parse().unwrap()), channels, ..unscoped.clone() };
    let own = "device.e1".parse().unwrap();
    let other = "device.e2".parse().unwrap();
    assert!(claims.require_channel(&own).is_ok());
    assert_eq!(claims.require_channel(&other).unwrap_err().status, 403);
    assert!(claims.require_edge(&"e1".parse().unwrap()).is_ok());
    assert_eq!(claims.require_edge(&"e2".parse().unwrap()).unwrap_err().code, "forbidden");
    assert!(
        claims.require_role(&[Role::Admin, Role::Viewer]).unwrap_err().message.contains("admin or viewer")
    );
    assert!(!unscoped.covers(&own));
    assert!(Claims { role: Role::Admin, ..unscoped }.covers(&own));
}

#[test]
fn bearer_scheme_is_read_in_any_letter_case() {
    let headers = |value: &str| [(http::header::AUTHORIZATION, value.parse().unwrap())].into_iter().collect();
    assert_eq!(bearer(&headers("bEaReR  abc")), Some("abc"));
    assert_eq!(bearer(&headers("Basic abc")), None);
}
