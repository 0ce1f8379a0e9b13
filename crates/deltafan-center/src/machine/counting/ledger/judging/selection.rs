//! The edges that a caller has named, by label or by id.

use std::collections::BTreeSet;
use std::sync::Arc;

use deltafan_api::List;
use deltafan_core::{EdgeId, Labels};

#[derive(Debug)]
struct Named {
    labels: Vec<Labels>,
    edges: BTreeSet<EdgeId>,
}

/// The default selects every edge. A clone is cheap.
#[derive(Debug, Clone, Default)]
pub(crate) struct Selection(Option<Arc<Named>>);

impl Selection {
    pub(crate) fn new(labels: &List<Labels>, edges: &List<EdgeId>) -> Self {
        let named = Named { labels: labels.0.clone(), edges: edges.0.iter().cloned().collect() };
        let names_some = !(named.labels.is_empty() && named.edges.is_empty());
        Self(names_some.then(|| Arc::new(named)))
    }

    pub(crate) fn is_everyone(&self) -> bool {
        self.0.is_none()
    }

    pub(crate) fn has(&self, edge: &EdgeId, labels: &Labels) -> bool {
        let has_id = |named: &Named| named.edges.is_empty() || named.edges.contains(edge);
        self.0.as_deref().is_none_or(has_id) && self.has_labels(labels)
    }

    pub(crate) fn has_labels(&self, labels: &Labels) -> bool {
        self.0.iter().flat_map(|named| &named.labels).all(|wanted| labels.includes(wanted))
    }

    pub(crate) fn names_edges(&self) -> bool {
        self.edges().next().is_some()
    }

    /// The ids that it names.
    pub(crate) fn edges(&self) -> impl Iterator<Item = &EdgeId> {
        self.0.iter().flat_map(|named| &named.edges)
    }
}
