//! The edges that a caller has named, by label or by id.

use std::collections::BTreeSet;
use std::sync::Arc;

use deltafan_api::List;
use deltafan_core::{EdgeId, Labels};

/// The default selects every edge. A copy is cheap.
#[derive(Debug, Clone, Default)]
pub(crate) struct Selection(Option<Arc<(Vec<Labels>, BTreeSet<EdgeId>)>>);

impl Selection {
    pub(crate) fn new(labels: &List<Labels>, edges: &List<EdgeId>) -> Self {
        let names_some = !(labels.0.is_empty() && edges.0.is_empty());
        Self(names_some.then(|| Arc::new((labels.0.clone(), edges.0.iter().cloned().collect()))))
    }

    pub(crate) fn is_everyone(&self) -> bool {
        self.0.is_none()
    }

    pub(crate) fn has(&self, edge: &EdgeId, labels: &Labels) -> bool {
        self.0.as_deref().is_none_or(|(wanted, edges)| {
            (edges.is_empty() || edges.contains(edge)) && wanted.iter().all(|wanted| labels.includes(wanted))
        })
    }

    /// The ids that it names.
    pub(super) fn edges(&self) -> impl Iterator<Item = &EdgeId> {
        self.0.iter().flat_map(|named| &named.1)
    }
}
