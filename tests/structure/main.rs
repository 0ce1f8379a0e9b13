//! No crate's top modules may import each other in a ring, so that each crate can be read from the bottom up.
//!
//! A *top module* is one that `lib.rs` or `main.rs` declares, together with everything inside it. A name that the root
//! re-exports belongs to the module that it comes from. Code under `#[cfg(test)]` does not count, and neither do items
//! that the root itself defines.
//!
//! To break a ring, move what the modules hand each other into the lower one, or into a module below both.

mod graph;
mod paths;
mod source;

use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

use crate::graph::Graph;
use crate::source::Module;

/// The root file of every library and program in the workspace.
fn crate_roots() -> Vec<PathBuf> {
    let output = Command::new(env!("CARGO"))
        .args(["metadata", "--no-deps", "--offline", "--format-version", "1"])
        .current_dir(env!("CARGO_MANIFEST_DIR"))
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let metadata: Value = serde_json::from_slice(&output.stdout).unwrap();

    let mut roots = Vec::new();
    for package in metadata["packages"].as_array().unwrap() {
        for target in package["targets"].as_array().unwrap() {
            if target["kind"][0] == "lib" || target["kind"][0] == "bin" {
                roots.push(target["src_path"].as_str().unwrap().into());
            }
        }
    }
    roots
}

#[test]
fn no_crate_has_a_ring_among_its_top_modules() {
    let roots = crate_roots();
    assert!(roots.iter().any(|root| root.ends_with("deltafan-center/src/lib.rs")), "{roots:?}");

    let mut report = String::new();
    for root in roots {
        let graph = Graph::of(&Module::read_crate(&root));
        for ring in graph.rings() {
            report += &format!("\n{} has the ring {}", root.display(), graph.explain(&ring));
        }
    }
    assert!(report.is_empty(), "{report}");
}

/// The graph of a crate whose whole source is `source`.
fn graph_of(source: &str) -> Graph {
    Graph::of(&Module::parse_crate(source, Path::new("lib.rs")))
}

#[test]
fn a_ring_is_named_with_the_imports_that_tie_it() {
    let graph = graph_of(
        "mod api { use crate::store::Row; }
         mod events { use crate::machine::Now; }
         mod machine { use crate::store::Batch; }
         mod store { use crate::events::Event; }",
    );
    let rings = graph.rings();
    assert_eq!(rings, [["events", "machine", "store"]]);
    assert_eq!(
        graph.explain(&rings[0]),
        "events -> machine -> store -> events\n  \
         lib.rs uses crate::machine::Now\n  \
         lib.rs uses crate::store::Batch\n  \
         lib.rs uses crate::events::Event\n"
    );
}

#[test]
fn a_ring_is_found_however_its_last_import_is_written() {
    for upward in [
        "use crate::high::Named;",
        "use crate::{other, high::{self as above}};",
        "use super::high::*;",
        "use crate::*;",
        "mod inner { use super::super::high::Named; }",
        "fn call() { use crate::high::Named; }",
        "fn call() { crate::high::run() }",
        "struct Holder(Vec<crate::high::Named>);",
        "fn call() { println!(\"{}\", (crate::high::run())) }",
        "#[serde(with = \"crate::high\")] struct Holder;",
        "use crate::Named;",
        "use crate::Renamed;",
        "use crate::Globbed;",
        "use crate::Nested;",
    ] {
        let graph = graph_of(&format!(
            "pub use high::{{Named, Named as Renamed}};
             pub use self::high::all::*;
             mod high {{
                 use crate::low::Base;
                 pub mod all {{
                     pub struct Globbed;
                     pub use self::inner::*;
                     mod inner {{ pub enum Nested {{}} }}
                 }}
             }}
             mod low {{ {upward} }}
             mod other {{}}"
        ));
        assert_eq!(graph.rings(), [["high", "low"]], "{upward}");
    }
}

#[test]
fn tests_comments_and_namesakes_make_no_ring() {
    for harmless in [
        "#[cfg(test)] mod tests { use crate::high::Named; }",
        "#[cfg(test)] use crate::high::Named;",
        "/// See [`crate::high`].\n struct Base;",
        "use another_crate::high::Named;",
        "mod high {} mod inner { use super::high::Named; }",
        "use crate::low::Base;",
    ] {
        let graph = graph_of(&format!("mod high {{ use crate::low::Base; }} mod low {{ {harmless} }}"));
        assert!(graph.rings().is_empty(), "{harmless}");
    }
}
