//! Serves the dashboard, whose files are in this crate's `dashboard/` directory.
//!
//! The files hold no data and need no token: the page calls the API with the token that it is given.

use axum::response::IntoResponse;
use axum::routing::get;
use axum::{Json, Router};
use http::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, REFERRER_POLICY, X_CONTENT_TYPE_OPTIONS,
};

/// Under this policy only the dashboard's own files run, they reach only this center, and the browser refuses to
/// parse any string as markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'; trusted-types worker";

const PAGE: &str = include_str!("../dashboard/index.html");
/// A service worker controls only the directory that it is served from, so this one is served from the root.
const WORKER: File = File { path: "/dashboard-worker.js", text: include_str!("../dashboard/worker.js") };

/// A file that is built into the program.
#[derive(Clone, Copy)]
struct File {
    /// Where it is served.
    path: &'static str,
    text: &'static str,
}

macro_rules! embed {
    ($($path:literal,)*) => {
        &[$(File { path: concat!("/dashboard/", $path), text: include_str!(concat!("../dashboard/", $path)) }),*]
    };
}

/// The files that the page loads.
const FILES: &[File] = embed![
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
    let mut router = Router::new()
        .route("/", get(async || respond("text/html; charset=utf-8", PAGE)))
        .route("/dashboard/files.json", get(list_files));
    for &File { path, text } in FILES.iter().chain([&WORKER]) {
        router = router.route(path, get(move || async move { respond(content_type(path), text) }));
    }
    router
}

/// The files for the service worker to keep, by their paths relative to the page.
async fn list_files() -> Json<Vec<&'static str>> {
    Json(FILES.iter().map(|file| file.path.trim_start_matches('/')).collect())
}

fn content_type(path: &str) -> &'static str {
    match path.rsplit('.').next() {
        Some("css") => "text/css; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => "text/javascript; charset=utf-8",
    }
}

fn respond(content_type: &'static str, text: &'static str) -> impl IntoResponse {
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
