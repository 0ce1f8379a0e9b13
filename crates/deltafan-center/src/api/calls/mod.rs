//! The calls under `/v1`, with one handler for each.
//!
//! | what a handler states | where |
//! | --- | --- |
//! | its method and path | `#[utoipa::path]`, from which both the router and `/openapi.json` are made |
//! | who may call it | its first argument: a `Caller`, a `ChannelCaller` or `Anyone` |
//! | its reply | its return type, `ApiResult<Reply<Body>>` |
//! | what a viewer may see of that | `impl ForViewers for Body`, if it admits viewers |
//! | its quota, and its need of the ledger | the constructor of the request that it makes, in `machine/asking/` |
//!
//! Each file lists its handlers in `calls!`. Leaving out any of these does not compile.

// A handler that is missing from its file's `calls!` is dead code.
#![deny(dead_code)]

mod blobs;
mod channels;
mod events;
mod fleet;
mod history;
mod keys;
mod publish;
mod rollouts;
mod status;
mod tokens;

use deltafan_api::ErrorCode;
use deltafan_core::Key;
use serde::Deserialize;

use super::caller::{Anyone, Caller, ChannelCaller};
use super::refusal::{ApiResult, ErrorResponse};
use super::reply::Reply;
use super::routes::Routes;

pub(super) fn routes() -> Routes {
    channels::routes()
        .merge(history::routes())
        .merge(publish::routes())
        .merge(blobs::routes())
        .merge(status::routes())
        .merge(rollouts::routes())
        .merge(events::routes())
        .merge(fleet::routes())
        .merge(tokens::routes())
        .merge(keys::routes())
}

/// Makes the [`Routes`] of the handlers that it names, and checks that each has the shape of a [`Call`].
macro_rules! calls {
    ($($handler:ident),+ $(,)?) => {{
        $($crate::api::calls::check_shape($handler);)+
        $crate::api::routes::routes!($($handler),+)
    }};
}
use calls;

fn check_shape<Arguments>(_handler: impl Call<Arguments>) {}

/// A handler whose first argument says who may call it, and which returns a [`Reply`].
#[diagnostic::on_unimplemented(
    message = "a handler takes a `Caller`, a `ChannelCaller` or `Anyone` first, and returns `ApiResult<Reply<_>>`"
)]
trait Call<Arguments> {}

/// The extractors that say who may make a call.
trait Admission {}

impl<Role> Admission for Caller<Role> {}
impl<Role> Admission for ChannelCaller<Role> {}
impl Admission for Anyone {}

/// Implements [`Call`] for the handlers that take this many arguments after the first.
macro_rules! impl_call {
    ($($argument:ident),*) => {
        impl<Handler, Handling, Body, Who: Admission, $($argument),*> Call<(Who, $($argument,)*)> for Handler
        where
            Handler: Fn(Who, $($argument),*) -> Handling,
            Handling: Future<Output = ApiResult<Reply<Body>>>,
        {
        }
    };
}
impl_call!();
impl_call!(A);
impl_call!(A, B);
impl_call!(A, B, C);
impl_call!(A, B, C, D);

/// The key in a path, with any slashes that it has.
#[derive(Deserialize, utoipa::IntoParams)]
#[into_params(parameter_in = Path)]
struct KeyPath {
    /// The key, percent-encoded. A slash may stay as it is.
    #[param(value_type = String, min_length = 1, example = "main.conf")]
    key: Key,
}

/// The number of a message in a path.
#[derive(Deserialize, utoipa::IntoParams)]
#[into_params(parameter_in = Path)]
struct MessagePath {
    /// The message's number, from the response that sent it.
    #[param(example = 1)]
    number: u64,
}

/// Runs a change of several steps in a task of its own, so that all of them are done even if the caller hangs up.
async fn run_to_end<Done: Send + 'static>(
    change: impl Future<Output = ApiResult<Done>> + Send + 'static,
) -> ApiResult<Done> {
    let joined = tokio::spawn(change).await;
    joined.map_err(|cause| ErrorResponse::new(ErrorCode::OutcomeUnknown, cause.to_string()))?
}
