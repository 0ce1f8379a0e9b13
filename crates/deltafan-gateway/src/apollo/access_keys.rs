//! An access key's secret is an edge token. A client sends only a signature made with it, so the relay must know
//! the tokens that an app may use. It reads them from a channel, and checks the one that fits as it would any other.
//! The channel's keys are `APP` or `APP/NAME`.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use aws_lc_rs::hmac;
use base64::{Engine, engine::general_purpose::STANDARD};
use deltafan_core::{ACCESS_KEYS_CHANNEL, Digest, Manifest};
use deltafan_server::{HttpError, token::Claims};
use http::{StatusCode, request::Parts};
use parking_lot::Mutex;

use crate::{Peer, Who, http1::header};

/// The same as Apollo's.
const MAX_CLOCK_DIFFERENCE: Duration = Duration::from_secs(60);
/// Each may cost every request one signature.
const MAX_KEYS_PER_APP: usize = 16;

type TokensByApp = HashMap<String, Vec<String>>;

/// The channel's content by app, kept until it changes.
#[derive(Default)]
pub(crate) struct AccessKeys(Mutex<Option<(Digest, Arc<TokensByApp>)>>);

impl AccessKeys {
    fn of(&self, content: &Manifest) -> Arc<TokensByApp> {
        let mut kept = self.0.lock();
        kept.take_if(|(digest, _)| *digest != content.digest());
        let (_, tokens) = kept.get_or_insert_with(|| {
            let mut tokens = TokensByApp::new();
            for (key, value) in content.iter() {
                let token = value.in_memory().and_then(|bytes| std::str::from_utf8(bytes).ok());
                let app = key.as_str().split('/').next().unwrap_or_default();
                // Editors add line breaks and byte order marks.
                let token = token.map(|token| token.trim_start_matches('\u{feff}').trim().to_owned());
                tokens.entry(app.to_owned()).or_default().extend(token);
            }
            (content.digest(), Arc::new(tokens))
        });
        Arc::clone(tokens)
    }
}

/// The claims of the token that signed a request for `app`.
pub(super) async fn verify(request: &Parts, app: &str, peer: &Peer<'_>) -> Result<Arc<Claims>, HttpError> {
    let (gateways, anonymous) = (peer.gateways, peer.admit(None)?);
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
        Some(_) => request.uri.path_and_query().map_or("", |it| it.as_str()),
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
