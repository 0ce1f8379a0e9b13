//! Directories as maps from relative path to bytes.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

/// Writes files under `dir`, with the directories above them.
pub(crate) fn write_tree(dir: impl AsRef<Path>, files: &[(&str, impl AsRef<[u8]>)]) {
    for (name, content) in files {
        let path = dir.as_ref().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }
}

/// Every file under `dir`, through links. What is missing or vanishes meanwhile is left out.
pub(crate) fn read_tree(dir: impl AsRef<Path>) -> BTreeMap<String, Vec<u8>> {
    let mut files = BTreeMap::new();
    for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
        let (name, path) = (entry.file_name().to_string_lossy().into_owned(), entry.path());
        if path.is_dir() {
            files
                .extend(read_tree(path).into_iter().map(|(below, bytes)| (format!("{name}/{below}"), bytes)));
        } else if let Ok(bytes) = fs::read(path) {
            files.insert(name, bytes);
        }
    }
    files
}
