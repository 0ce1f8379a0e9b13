//! Why a term could not start, or could not go on.

use deltafan_api::{ErrorCode, Refusal};

use crate::CenterError;
use crate::machine::LoadError;
use crate::store::StoreError;

/// Why the store could not be loaded.
pub(crate) enum LoadFailure {
    /// The store did not respond, and may do so next time.
    Passing(Refusal),
    /// The store holds something that this center cannot use, so trying again would not help.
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
