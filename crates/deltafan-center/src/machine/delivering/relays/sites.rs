//! The name and region behind each relay's number, in a form that jobs can take a copy of.

use std::collections::BTreeMap;
use std::ops::Index;
use std::sync::Arc;

use deltafan_core::{Region, RelayName};
use serde::{Deserialize, Serialize};

/// A relay's number in the ledger. The relay is forgotten only after every entry that names it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct RelayId(pub(super) u32);

/// A relay's name and region.
#[derive(Debug, Clone)]
pub(crate) struct Site {
    pub(crate) name: RelayName,
    pub(crate) region: Region,
}

/// Every relay's site. A copy is cheap, and later changes do not affect it.
#[derive(Debug, Clone, Default)]
pub(crate) struct Sites(Arc<BTreeMap<RelayId, Site>>);

impl Sites {
    pub(super) fn insert(&mut self, id: RelayId, site: Site) {
        Arc::make_mut(&mut self.0).insert(id, site);
    }

    pub(super) fn remove(&mut self, id: RelayId) {
        Arc::make_mut(&mut self.0).remove(&id);
    }

    pub(crate) fn contains(&self, id: RelayId) -> bool {
        self.0.contains_key(&id)
    }

    pub(crate) fn has_region(&self, region: &Region) -> bool {
        self.0.values().any(|site| site.region == *region)
    }
}

impl Index<RelayId> for Sites {
    type Output = Site;

    fn index(&self, id: RelayId) -> &Site {
        &self.0[&id]
    }
}
