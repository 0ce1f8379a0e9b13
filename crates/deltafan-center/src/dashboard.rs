//! Serves the dashboard, whose files are in this crate's `dashboard/` directory.
//!
//! The files hold no data and need no token: the page calls the API with the token that it is given.

use axum::response::IntoResponse;
use axum::routing::get;
use axum::{Json, Router};
use http::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, REFERRER_POLICY, X_CONTENT_TYPE_OPTIONS,
};

/// Only these files run, they reach only this center, and the browser refuses to parse any string as markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'; trusted-types worker";

const PAGE: &str = include_str!("../dashboard/index.html");
/// A service worker looks after only the directory that it is served from.
const WORKER: (&str, &str) = ("/dashboard-worker.js", include_str!("../dashboard/worker.js"));

macro_rules! embed {
    ($($path:literal,)*) => {
        &[$((concat!("/dashboard/", $path), include_str!(concat!("../dashboard/", $path)))),*]
    };
}

/// The address and text of each file that the page loads.
const FILES: &[(&str, &str)] = embed![
    "api.js",
    "dom.js",
    "draft.js",
    "format.js",
    "icon.svg",
    "live.js",
    "main.js",
    "offline.js",
    "pages/channel-edges.js",
    "pages/channel-frame.js",
    "pages/channel.js",
    "pages/channels.js",
    "pages/diff.js",
    "pages/draft.js",
    "pages/edge.js",
    "pages/edges.js",
    "pages/events.js",
    "pages/fleet.js",
    "pages/index.js",
    "pages/key.js",
    "pages/keys.js",
    "pages/messages.js",
    "pages/relays.js",
    "pages/search.js",
    "pages/sign-in.js",
    "recent.js",
    "route.js",
    "session.js",
    "storage.js",
    "styles/editor.css",
    "styles/layout.css",
    "styles/phone.css",
    "styles/theme.css",
    "styles/widgets.css",
    "text/bytes.js",
    "text/editing.js",
    "text/hunks.js",
    "text/lines.js",
    "text/private-keys.js",
    "widgets/bar.js",
    "widgets/basics.js",
    "widgets/confirm.js",
    "widgets/curve.js",
    "widgets/diff.js",
    "widgets/loading.js",
    "widgets/publish.js",
    "widgets/reasons.js",
    "widgets/rollout.js",
    "widgets/table.js",
    "widgets/versions.js",
];

/// The page at `/`, and its files below `/dashboard/`.
pub(crate) fn router<State: Clone + Send + Sync + 'static>() -> Router<State> {
    let names = async || Json(FILES.iter().map(|(path, _)| &path[1..]).collect::<Vec<_>>());
    let page = Router::new()
        .route("/", get(async || file("text/html; charset=utf-8", PAGE)))
        .route("/dashboard/files.json", get(names));
    FILES.iter().chain([&WORKER]).fold(page, |router, &(path, text)| {
        router.route(path, get(move || async move { file(content_type(path), text) }))
    })
}

fn content_type(path: &str) -> &'static str {
    match path.rsplit('.').next() {
        Some("css") => "text/css; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => "text/javascript; charset=utf-8",
    }
}

fn file(content_type: &'static str, text: &'static str) -> impl IntoResponse {
    let headers = [
        (CONTENT_TYPE, content_type),
        (CONTENT_SECURITY_POLICY, POLICY),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (REFERRER_POLICY, "no-referrer"),
        // After an upgrade, a page must not mix modules of two releases.
        (CACHE_CONTROL, "no-cache"),
    ];
    (headers, text)
}
