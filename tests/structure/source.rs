//! Reading a crate's files into a tree of modules.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use syn::{Attribute, Item};

/// A module of a crate, without the modules that only tests have.
pub(crate) struct Module {
    /// The file that holds its items.
    pub(crate) file: PathBuf,
    /// Every item that is not a module.
    pub(crate) items: Vec<Item>,
    pub(crate) children: BTreeMap<String, Module>,
}

impl Module {
    pub(crate) fn read_crate(root: &Path) -> Self {
        Self::parse_crate(&read(root), root)
    }

    /// Takes `source` for the text of the file `root`.
    pub(crate) fn parse_crate(source: &str, root: &Path) -> Self {
        Self::new(parse(source, root), root, root.parent().unwrap())
    }

    /// `dir` is where the files of the module's children are.
    fn new(items: Vec<Item>, file: &Path, dir: &Path) -> Self {
        let mut module = Self { file: file.into(), items: Vec::new(), children: BTreeMap::new() };
        for item in items {
            match item {
                Item::Mod(child) if is_for_tests(&child.attrs) => {}
                Item::Mod(child) => {
                    let name = child.ident.to_string();
                    let child_dir = dir.join(&name);
                    let child = match child.content {
                        Some((_braces, items)) => Self::new(items, file, &child_dir),
                        None => Self::read_child(&child_dir),
                    };
                    module.children.insert(name, child);
                }
                other => module.items.push(other),
            }
        }
        module
    }

    /// Reads `DIR.rs`, or else `DIR/mod.rs`.
    fn read_child(dir: &Path) -> Self {
        let beside = dir.with_extension("rs");
        let file = if beside.exists() { beside } else { dir.join("mod.rs") };
        Self::new(parse(&read(&file), &file), &file, dir)
    }
}

/// Whether one of the attributes is `#[cfg(test)]`.
pub(crate) fn is_for_tests(attributes: &[Attribute]) -> bool {
    attributes.iter().any(|attribute| {
        attribute.path().is_ident("cfg")
            && attribute.parse_args::<syn::Ident>().is_ok_and(|condition| condition == "test")
    })
}

fn read(file: &Path) -> String {
    fs::read_to_string(file).unwrap_or_else(|error| panic!("cannot read {}: {error}", file.display()))
}

fn parse(source: &str, file: &Path) -> Vec<Item> {
    syn::parse_file(source).unwrap_or_else(|error| panic!("cannot parse {}: {error}", file.display())).items
}
