//! What a request gets back.

use std::any::{Any, type_name};
use std::fmt::Debug;

use deltafan_api::{ErrorCode, Refusal};
use deltafan_core::ChannelName;

/// A reply, or why there is none.
pub type Response = Result<Reply, Refusal>;

/// The reply to a request of any kind. It holds the type that its [`Request`](super::Request) names.
#[derive(Debug)]
pub struct Reply(Box<dyn ReplyBody>);

/// A type that a request can get as its reply.
pub(crate) trait ReplyBody: Any + Debug + Send {
    fn shown_edges(&self) -> ShownEdges<'_>;
}

/// Whose edges a reply counts or lists. The reply is held until the store has those edges, so that a crash
/// cannot lose an edge that a caller has seen.
pub(crate) enum ShownEdges<'a> {
    None,
    Of(&'a ChannelName),
    OfAnyChannel,
}

/// A plain yes or no names no edges.
impl ReplyBody for bool {
    fn shown_edges(&self) -> ShownEdges<'_> {
        ShownEdges::None
    }
}

impl Reply {
    pub(crate) fn new(body: impl ReplyBody) -> Self {
        Self(Box::new(body))
    }

    /// The body, if it is a `Body`.
    pub fn body<Body: Any>(&self) -> Option<&Body> {
        let body: &dyn Any = &*self.0;
        body.downcast_ref()
    }

    /// Takes the body out. This fails only if `Body` is not the type that the request names.
    pub fn into_body<Body: Any>(self) -> Result<Body, Refusal> {
        let body: Box<dyn Any> = self.0;
        match body.downcast() {
            Ok(body) => Ok(*body),
            Err(_) => {
                let message = format!("the center's reply is not the expected {}", type_name::<Body>());
                Err(Refusal::new(ErrorCode::Internal, message))
            }
        }
    }

    pub(crate) fn shown_edges(&self) -> ShownEdges<'_> {
        self.0.shown_edges()
    }
}
