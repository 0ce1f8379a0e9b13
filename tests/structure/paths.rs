//! Finding the paths that a module's items mention: in `use`, in code, and in the arguments of macros and attributes.

use proc_macro2::{TokenStream, TokenTree};
use syn::visit::{self, Visit};
use syn::{Item, ItemUse, UseTree};

use crate::source::is_for_tests;

/// The last segment of a path such as `crate::store::*`.
pub(crate) const GLOB: &str = "*";

/// A path such as `super::store::Row`, cut at each `::`.
pub(crate) type Segments = Vec<String>;

/// One name that a `use` brings in.
pub(crate) struct Import {
    pub(crate) path: Segments,
    /// What the importing module calls it, or [`GLOB`].
    pub(crate) name: String,
}

/// Every name that the `use` brings in.
pub(crate) fn imports_of(item: &ItemUse) -> Vec<Import> {
    flatten(&item.tree, &[])
}

fn flatten(tree: &UseTree, prefix: &[String]) -> Vec<Import> {
    let path_to = |last: String| [prefix, &[last]].concat();
    match tree {
        UseTree::Path(step) => flatten(&step.tree, &path_to(step.ident.to_string())),
        UseTree::Group(group) => group.items.iter().flat_map(|tree| flatten(tree, prefix)).collect(),
        UseTree::Glob(_) => vec![Import { path: path_to(GLOB.into()), name: GLOB.into() }],
        UseTree::Name(leaf) if leaf.ident == "self" => {
            vec![Import { path: prefix.into(), name: prefix.last().unwrap().clone() }]
        }
        UseTree::Name(leaf) => {
            vec![Import { path: path_to(leaf.ident.to_string()), name: leaf.ident.to_string() }]
        }
        UseTree::Rename(leaf) => {
            vec![Import { path: path_to(leaf.ident.to_string()), name: leaf.rename.to_string() }]
        }
    }
}

/// Every path in the items, as it is written.
pub(crate) fn mentioned_in(items: &[Item]) -> Vec<Segments> {
    let mut finder = Finder { paths: Vec::new() };
    for item in items {
        finder.visit_item(item);
    }
    finder.paths
}

struct Finder {
    paths: Vec<Segments>,
}

impl Visit<'_> for Finder {
    fn visit_item(&mut self, item: &Item) {
        let attributes = match item {
            Item::Const(item) => item.attrs.as_slice(),
            Item::Enum(item) => &item.attrs,
            Item::Fn(item) => &item.attrs,
            Item::Impl(item) => &item.attrs,
            Item::Struct(item) => &item.attrs,
            Item::Use(item) => &item.attrs,
            _ => &[],
        };
        if !is_for_tests(attributes) {
            visit::visit_item(self, item);
        }
    }

    fn visit_impl_item_fn(&mut self, method: &syn::ImplItemFn) {
        if !is_for_tests(&method.attrs) {
            visit::visit_impl_item_fn(self, method);
        }
    }

    fn visit_item_use(&mut self, item: &ItemUse) {
        self.paths.extend(imports_of(item).into_iter().map(|import| import.path));
    }

    fn visit_path(&mut self, path: &syn::Path) {
        self.paths.push(path.segments.iter().map(|segment| segment.ident.to_string()).collect());
        visit::visit_path(self, path);
    }

    /// The parser leaves the arguments of macros and attributes as tokens, so their paths are pieced together here.
    fn visit_token_stream(&mut self, tokens: &TokenStream) {
        let mut colons = 0;
        for token in tokens.clone() {
            match &token {
                TokenTree::Ident(name) => match self.paths.last_mut() {
                    Some(path) if colons == 2 => path.push(name.to_string()),
                    _ => self.paths.push(vec![name.to_string()]),
                },
                TokenTree::Group(group) => self.visit_token_stream(&group.stream()),
                // Serde takes paths as strings.
                TokenTree::Literal(text) => {
                    self.paths.push(text.to_string().trim_matches('"').split("::").map(Into::into).collect());
                }
                TokenTree::Punct(_) => {}
            }
            let is_colon = matches!(&token, TokenTree::Punct(mark) if mark.as_char() == ':');
            colons = if is_colon { colons + 1 } else { 0 };
        }
    }
}
