//! The flags that narrow a command to some edges.

use deltafan_api::List;
use deltafan_core::{EdgeId, Labels};

#[derive(Debug, Clone, clap::Args)]
pub(crate) struct SelectionFlags {
    /// Take only edges with this label. If you give several, an edge must have all of them.
    #[arg(id = "label", long, value_name = "NAME=VALUE", value_parser = parse_label)]
    pub(crate) labels: Vec<Labels>,
    /// Take only this edge. You can give several.
    #[arg(id = "edge", long, value_name = "ID", value_delimiter = ',')]
    pub(crate) edges: Vec<EdgeId>,
}

impl SelectionFlags {
    pub(crate) fn label(&self) -> List<Labels> {
        List(self.labels.clone())
    }

    pub(crate) fn edge(&self) -> List<EdgeId> {
        List(self.edges.clone())
    }

    pub(crate) fn is_everyone(&self) -> bool {
        self.labels.is_empty() && self.edges.is_empty()
    }
}

pub(super) fn parse_label(text: &str) -> Result<Labels, String> {
    let labels: Labels = text.parse().map_err(|error: deltafan_core::Invalid| error.to_string())?;
    if labels.is_empty() { Err("write it as NAME=VALUE".into()) } else { Ok(labels) }
}
