//! The API's description, `/openapi.json`, which is gathered from the descriptions of the handlers.

use std::sync::LazyLock;

use axum::response::IntoResponse;
use deltafan_api::ErrorBody;
use http::header::CONTENT_TYPE;
use utoipa::openapi::security::{HttpAuthScheme, HttpBuilder, SecurityScheme};
use utoipa::openapi::{Content, Ref, ResponseBuilder};
use utoipa::{IntoParams, OpenApi, ToSchema};

use super::{calls, health};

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

/// The part of the description that belongs to no call.
#[derive(OpenApi)]
#[openapi(
    info(
        title = "deltafan center",
        description = "Publish versions, and see which edges have applied them.",
        license(name = "MIT OR Apache-2.0", identifier = "MIT OR Apache-2.0"),
    ),
    components(schemas(ErrorBody)),
    security(("token" = [])),
)]
struct Preamble;

pub(super) async fn document() -> impl IntoResponse {
    static JSON: LazyLock<String> =
        LazyLock::new(|| describe().to_json().expect("a description is plain data"));
    ([(CONTENT_TYPE, "application/json")], JSON.as_str())
}

fn describe() -> utoipa::openapi::OpenApi {
    let mut description = Preamble::openapi();
    description.merge(calls::routes().description);
    description.merge(health::routes().description);

    let bearer = HttpBuilder::new().scheme(HttpAuthScheme::Bearer).bearer_format("JWT").build();
    description.components.get_or_insert_default().add_security_scheme("token", SecurityScheme::Http(bearer));

    // Any call can be refused, and every refusal has the same shape.
    let refusal = ResponseBuilder::new()
        .description("A refusal, with its cause.")
        .content("application/json", Content::new(Some(Ref::from_schema_name(ErrorBody::name()))))
        .build();
    for path in description.paths.paths.values_mut() {
        let operations = [&mut path.get, &mut path.post, &mut path.put, &mut path.patch, &mut path.delete];
        for operation in operations.into_iter().flatten() {
            for statuses in ["4XX", "5XX"] {
                operation.responses.responses.insert(statuses.to_owned(), refusal.clone().into());
            }
        }
    }
    description
}
