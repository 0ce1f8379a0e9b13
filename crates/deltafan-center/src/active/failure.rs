//! Why a term could not start, or could not go on.

use deltafan_api::{ErrorCode, Refusal};

use crate::CenterError;
use crate::machine::LoadError;
use crate::store::StoreError;

/// Why a term could not start.
pub(crate) enum LoadFailure {
    /// The store did not answer, and may next time.
    Passing(Refusal),
    /// What it holds makes no sense.
    Lasting(CenterError),
}

impl From<Refusal> for LoadFailure {
    fn from(refusal: Refusal) -> Self {
        if refusal.code == ErrorCode::Internal {
            Self::Lasting(refusal.into())
        } else {
            Self::Passing(refusal)
        }
    }
}

impl From<StoreError> for LoadFailure {
    fn from(error: StoreError) -> Self {
        Self::Passing(error.into())
    }
}

impl From<LoadError> for LoadFailure {
    fn from(error: LoadError) -> Self {
        Self::Lasting(error.into())
    }
}
