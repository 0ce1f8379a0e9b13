//! Checks the signature of a request. The relay finds the edge token that made it among the app's access keys,
//! and then checks that token as it would any other.

use std::{
    sync::Arc,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use aws_lc_rs::hmac;
use base64::{Engine, engine::general_purpose::STANDARD};
use deltafan_core::ACCESS_KEYS_CHANNEL;
use deltafan_server::{HttpError, token::Claims};
use http::{StatusCode, request::Parts};

use crate::{http1::header, peer::Peer, who::Who};

/// Apollo's own server allows the same difference.
const MAX_CLOCK_DIFFERENCE: Duration = Duration::from_secs(60);
/// The limit keeps requests cheap, since each may have to try every key of its app.
const MAX_KEYS_PER_APP: usize = 16;

/// The claims of the token that signed a request for `app`. An unsigned request gets claims that cover no channel.
pub(super) async fn verify(request: &Parts, app: &str, peer: &Peer<'_>) -> Result<Arc<Claims>, HttpError> {
    let gateways = peer.gateways;
    let anonymous = peer.admit(None)?;
    let Some(signed) = header(&request.headers, "authorization").strip_prefix("Apollo ") else {
        return Ok(anonymous);
    };
    let refuse = |message: String| HttpError::new(StatusCode::UNAUTHORIZED, "unauthorized", message);
    let timestamp = header(&request.headers, "timestamp");
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    if !timestamp.parse().is_ok_and(|ms| now.abs_diff(Duration::from_millis(ms)) < MAX_CLOCK_DIFFERENCE) {
        return Err(refuse("the request's Timestamp is over a minute from the relay's clock".into()));
    }
    let channel = ACCESS_KEYS_CHANNEL.parse().expect("it is a valid name");
    let view = gateways.edges.read(&Who::observer(anonymous), None, &channel).await?;
    let by_app = view.content.map(|content| gateways.access_keys.of(&content)).unwrap_or_default();
    let tokens = by_app.get(app).map_or(&[][..], Vec::as_slice);
    if tokens.len() > MAX_KEYS_PER_APP {
        return Err(refuse(format!("the app has over {MAX_KEYS_PER_APP} keys in {channel}; delete some")));
    }

    let signature = STANDARD.decode(signed.rsplit(':').next().unwrap_or_default()).unwrap_or_default();
    let path = match request.uri.query() {
        None | Some("") => request.uri.path(),
        Some(_) => request.uri.path_and_query().map_or("", |both| both.as_str()),
    };
    let message = format!("{timestamp}\n{path}");
    let fits = |token: &&String| {
        let key = hmac::Key::new(hmac::HMAC_SHA1_FOR_LEGACY_USE_ONLY, token.as_bytes());
        hmac::verify(&key, message.as_bytes(), &signature).is_ok()
    };
    let token = tokens.iter().find(fits).ok_or_else(|| {
        refuse(format!(
            "no access key of this app made the signature; put its edge token in the channel {channel}"
        ))
    })?;
    peer.admit(Some(token))
}
