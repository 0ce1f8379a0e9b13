//! The secrets of Apollo's access keys, each of which is an edge token.
//!
//! An Apollo client sends only a signature made with its secret, so the relay must know the tokens that an app
//! may use. An operator publishes them to a channel, under the keys `APP` or `APP/NAME`.

use std::{collections::HashMap, sync::Arc};

use deltafan_core::{Digest, Manifest};
use parking_lot::Mutex;

type TokensByApp = HashMap<String, Vec<String>>;

/// A cache of the channel's tokens, sorted by app. It is made anew when the channel's content changes.
#[derive(Default)]
pub(crate) struct AccessKeys(Mutex<Option<Cached>>);

struct Cached {
    digest: Digest,
    tokens: Arc<TokensByApp>,
}

impl AccessKeys {
    pub(crate) fn of(&self, content: &Manifest) -> Arc<TokensByApp> {
        let digest = content.digest();
        let mut cached = self.0.lock();
        cached.take_if(|cached| cached.digest != digest);
        let cached = cached.get_or_insert_with(|| Cached { digest, tokens: Arc::new(by_app(content)) });
        Arc::clone(&cached.tokens)
    }
}

fn by_app(content: &Manifest) -> TokensByApp {
    let mut tokens = TokensByApp::new();
    for (key, value) in content.iter() {
        let token = value.in_memory().and_then(|bytes| std::str::from_utf8(bytes).ok());
        let app = key.as_str().split('/').next().unwrap_or_default();
        // Editors add line breaks and byte order marks.
        let token = token.map(|token| token.trim_start_matches('\u{feff}').trim().to_owned());
        tokens.entry(app.to_owned()).or_default().extend(token);
    }
    tokens
}
