//! Which of a crate's top modules imports which, and the rings among them.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use syn::{Item, Visibility};

use crate::paths::{self, GLOB, Segments};
use crate::source::Module;

/// Top modules of which each imports the next, and the last imports the first.
pub(crate) type Ring = Vec<String>;

pub(crate) struct Graph {
    /// The top module behind each name that can follow `crate::`.
    owners: BTreeMap<String, String>,
    /// For each top module, those that it imports, each with a sentence that shows one such import.
    imports: BTreeMap<String, BTreeMap<String, String>>,
}

impl Graph {
    pub(crate) fn of(root: &Module) -> Self {
        let mut graph = Self { owners: owners(root), imports: BTreeMap::new() };
        for (name, module) in &root.children {
            graph.add_imports(module, std::slice::from_ref(name));
        }
        graph
    }

    /// Adds the imports of the module at `place`, and of all modules inside it.
    fn add_imports(&mut self, module: &Module, place: &[String]) {
        let top = &place[0];
        for written in paths::mentioned_in(&module.items) {
            let Some(path) = from_root(&written, place) else { continue };
            let Some(first) = path.first() else { continue };
            for (name, owner) in &self.owners {
                if (first == name || first == GLOB) && owner != top {
                    let example = format!("{} uses {}", module.file.display(), written.join("::"));
                    self.imports.entry(top.clone()).or_default().entry(owner.clone()).or_insert(example);
                }
            }
        }
        for (name, child) in &module.children {
            self.add_imports(child, &[place, std::slice::from_ref(name)].concat());
        }
    }

    /// The shortest ring through each module that is in one. Each ring starts with the least of its names.
    pub(crate) fn rings(&self) -> Vec<Ring> {
        let mut rings = BTreeSet::new();
        for mut ring in self.imports.keys().filter_map(|start| self.shortest_ring(start)) {
            let least = (0..ring.len()).min_by_key(|&index| &ring[index]).unwrap();
            ring.rotate_left(least);
            rings.insert(ring);
        }
        rings.into_iter().collect()
    }

    /// A breadth-first search for a way back to `start`.
    fn shortest_ring(&self, start: &str) -> Option<Ring> {
        let mut seen = BTreeSet::new();
        let mut chains = VecDeque::from([vec![start.to_owned()]]);
        while let Some(chain) = chains.pop_front() {
            let Some(imported) = self.imports.get(chain.last().unwrap()) else { continue };
            for next in imported.keys() {
                if next == start {
                    return Some(chain);
                }
                if seen.insert(next) {
                    chains.push_back([&chain, std::slice::from_ref(next)].concat());
                }
            }
        }
        None
    }

    /// Names the ring, and shows an import for each of its steps.
    pub(crate) fn explain(&self, ring: &[String]) -> String {
        let closed = [ring, &ring[..1]].concat();
        let mut text = format!("{}\n", closed.join(" -> "));
        for (from, to) in ring.iter().zip(&closed[1..]) {
            text += &format!("  {}\n", self.imports[from][to]);
        }
        text
    }
}

/// Rewrites a path that the module at `place` has written, so that it starts at the root. Returns `None` unless it
/// starts with `crate` or `super`, since no other path leads out of a module without an import that is seen too.
fn from_root(written: &[String], place: &[String]) -> Option<Segments> {
    if written.first()? == "crate" {
        return Some(written[1..].to_vec());
    }
    let steps_up = written.iter().take_while(|segment| *segment == "super").count();
    if steps_up == 0 {
        return None;
    }
    let ancestor = &place[..place.len().checked_sub(steps_up)?];
    Some([ancestor, &written[steps_up..]].concat())
}

/// The top module behind each name in the root: the modules themselves, and whatever the root imports from them.
fn owners(root: &Module) -> BTreeMap<String, String> {
    let mut owners = BTreeMap::new();
    for item in &root.items {
        let Item::Use(item) = item else { continue };
        for import in paths::imports_of(item) {
            let path = without_start(&import.path);
            let top = &path[0];
            if root.children.contains_key(top) {
                for name in names_brought_in(root, &import) {
                    owners.insert(name, top.clone());
                }
            }
        }
    }
    for top in root.children.keys() {
        owners.insert(top.clone(), top.clone());
    }
    owners
}

/// The names that an import gives to `module`. A glob is expanded if it is of a module inside this one.
fn names_brought_in(module: &Module, import: &paths::Import) -> Vec<String> {
    if import.name != GLOB {
        return vec![import.name.clone()];
    }
    let path = without_start(&import.path);
    let source = path[..path.len() - 1].iter().try_fold(module, |module, name| module.children.get(name));
    source.map(exported_names).unwrap_or_default()
}

/// The names that a glob takes from the module.
fn exported_names(module: &Module) -> Vec<String> {
    let mut names = Vec::new();
    for item in &module.items {
        let (visibility, name) = match item {
            Item::Const(item) => (&item.vis, &item.ident),
            Item::Enum(item) => (&item.vis, &item.ident),
            Item::Fn(item) => (&item.vis, &item.sig.ident),
            Item::Static(item) => (&item.vis, &item.ident),
            Item::Struct(item) => (&item.vis, &item.ident),
            Item::Trait(item) => (&item.vis, &item.ident),
            Item::Type(item) => (&item.vis, &item.ident),
            Item::Use(item) if !matches!(item.vis, Visibility::Inherited) => {
                for import in paths::imports_of(item) {
                    names.extend(names_brought_in(module, &import));
                }
                continue;
            }
            _ => continue,
        };
        if !matches!(visibility, Visibility::Inherited) {
            names.push(name.to_string());
        }
    }
    names
}

/// The path without a leading `self` or `crate`.
fn without_start(path: &[String]) -> &[String] {
    if path[0] == "self" || path[0] == "crate" { &path[1..] } else { path }
}
