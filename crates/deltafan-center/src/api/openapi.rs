//! The API's description, gathered from the handlers' own.

use std::sync::LazyLock;

use axum::response::IntoResponse;
use deltafan_api::ErrorBody;
use http::header::CONTENT_TYPE;
use utoipa::openapi::security::{HttpAuthScheme, HttpBuilder, SecurityScheme};
use utoipa::openapi::{Content, Ref, ResponseBuilder};
use utoipa::{IntoParams, Modify, OpenApi, ToSchema};

use super::calls::{blobs, channels, events, fleet, history, keys, publish, rollouts, status, tokens};
use super::health;

/// The parameter of every call on one channel.
#[derive(IntoParams)]
#[into_params(parameter_in = Path)]
#[expect(dead_code, reason = "it only describes")]
pub(super) struct ChannelPath {
    /// The channel's name.
    #[param(pattern = "^[A-Za-z0-9][A-Za-z0-9._:-]{0,199}$", example = "waf")]
    channel: String,
}

/// The header of every call that makes a version.
#[derive(IntoParams)]
#[into_params(parameter_in = Header)]
#[expect(dead_code, reason = "it only describes")]
pub(super) struct IdempotencyHeader {
    /// Repeating the call with the same key gives the first response, and makes no second version.
    #[param(rename = "Idempotency-Key", nullable = false, pattern = "^[!-~]{1,255}$")]
    key: Option<String>,
}

/// Any bytes.
#[derive(ToSchema)]
#[schema(value_type = String, format = Binary)]
#[expect(dead_code, reason = "it only describes")]
pub(super) struct RawBytes(Vec<u8>);

#[derive(OpenApi)]
#[openapi(
    info(
        title = "deltafan center",
        description = "Publish versions, and see which edges have applied them.",
        license(name = "MIT OR Apache-2.0", identifier = "MIT OR Apache-2.0"),
    ),
    paths(
        publish::publish, publish::dry_run, publish::put_key, publish::delete_key, publish::roll_back,
        publish::send_message, publish::cancel_message, status::results, status::retry,
        publish::send_batch, channels::get_bookmarks,
        blobs::upload_blob, blobs::find_blob,
        channels::list_channels, channels::get_channel, channels::delete_channel, channels::get_settings,
        channels::change_settings, channels::list_keys, channels::get_key,
        events::list_events,
        history::list_versions, history::diff, history::erase,
        status::get_status, status::list_edges, status::why, status::convergence, status::prefix_status,
        status::run_audit, status::last_audit,
        rollouts::get_rollout, rollouts::promote, rollouts::abort,
        fleet::get_fleet, fleet::list_relays, fleet::search_edges, fleet::get_edge, fleet::forget,
        fleet::recover,
        tokens::whoami, tokens::create_token, tokens::create_tokens, tokens::list_tokens,
        tokens::revoke_token, tokens::revoke_tokens,
        tokens::revoke_edge,
        tokens::label_edge,
        tokens::readmit_edge,
        keys::public_keys, keys::list_generations, keys::rotate, keys::retire, keys::backup,
        health::healthz, health::readyz, health::metrics,
    ),
    components(schemas(ErrorBody)),
    security(("token" = [])),
    modifiers(&SharedByAllCalls),
)]
struct Description;

/// Adds the bearer token and the shape of a refusal.
struct SharedByAllCalls;

impl Modify for SharedByAllCalls {
    fn modify(&self, description: &mut utoipa::openapi::OpenApi) {
        let bearer = HttpBuilder::new().scheme(HttpAuthScheme::Bearer).bearer_format("JWT").build();
        description
            .components
            .get_or_insert_default()
            .add_security_scheme("token", SecurityScheme::Http(bearer));
        let refusal = ResponseBuilder::new()
            .description("A refusal, with its cause.")
            .content("application/json", Content::new(Some(Ref::from_schema_name(ErrorBody::name()))))
            .build();
        for path in description.paths.paths.values_mut() {
            let operations =
                [&mut path.get, &mut path.post, &mut path.put, &mut path.patch, &mut path.delete];
            for operation in operations.into_iter().flatten() {
                for statuses in ["4XX", "5XX"] {
                    operation.responses.responses.insert(statuses.to_owned(), refusal.clone().into());
                }
            }
        }
    }
}

pub(super) async fn document() -> impl IntoResponse {
    static JSON: LazyLock<String> =
        LazyLock::new(|| Description::openapi().to_json().expect("a description is plain data"));
    ([(CONTENT_TYPE, "application/json")], JSON.as_str())
}
