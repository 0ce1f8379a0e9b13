//! Builds the router from the handlers' own descriptions, so that each method and path is written once.

use std::sync::Arc;

use axum::Router;
use axum::handler::Handler;
use axum::routing::{MethodFilter, on};
use utoipa::openapi::OpenApi;

use super::Api;

/// Makes [`Routes`] of the handlers that it names, each of which has a `#[utoipa::path]`.
macro_rules! routes {
    ($($handler:ident),+ $(,)?) => {{
        #[derive(utoipa::OpenApi)]
        #[openapi(paths($($handler),+))]
        struct Description;

        $crate::api::routes::Routes::described_by(<Description as utoipa::OpenApi>::openapi())
            $(.serve(stringify!($handler), $handler))+
    }};
}
pub(super) use routes;

/// Some handlers: their router, and their part of `/openapi.json`.
pub(super) struct Routes {
    pub(super) router: Router<Arc<Api>>,
    pub(super) description: OpenApi,
}

impl Routes {
    pub(super) fn described_by(description: OpenApi) -> Self {
        Self { router: Router::new(), description }
    }

    /// Serves `handler` at the method and the path that the description gives for its `name`.
    pub(super) fn serve<Arguments: 'static>(
        mut self,
        name: &str,
        handler: impl Handler<Arguments, Arc<Api>>,
    ) -> Self {
        let (method, path) = self.find(name).expect("`routes!` describes every handler that it serves");
        // A key may hold slashes, which OpenAPI has no way to say.
        let path = path.replace("{key}", "{*key}");
        self.router = self.router.route(&path, on(method, handler));
        self
    }

    pub(super) fn merge(mut self, other: Self) -> Self {
        self.router = self.router.merge(other.router);
        self.description.merge(other.description);
        self
    }

    fn find(&self, name: &str) -> Option<(MethodFilter, &str)> {
        for (path, item) in &self.description.paths.paths {
            let operations = [
                (MethodFilter::GET, &item.get),
                (MethodFilter::POST, &item.post),
                (MethodFilter::PUT, &item.put),
                (MethodFilter::PATCH, &item.patch),
                (MethodFilter::DELETE, &item.delete),
            ];
            for (method, operation) in operations {
                if operation.as_ref().is_some_and(|operation| operation.operation_id.as_deref() == Some(name))
                {
                    return Some((method, path));
                }
            }
        }
        None
    }
}
