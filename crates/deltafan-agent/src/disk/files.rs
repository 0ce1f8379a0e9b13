//! What a directory is to hold: the layers' content merged, as paths that stay inside it and do not collide.

use std::collections::BTreeSet;

use anyhow::{Context, bail, ensure};
use deltafan_core::{Change, Manifest, Value, executable};

use super::state::INSIDE_PREFIX;

const NAME_MAX_BYTES: usize = 255;
/// The limit of the value that lists a channel's executable keys.
const MAX_LIST_BYTES: u64 = 64 << 20;

/// Whether the publisher has marked a file as executable.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum FileKind {
    Plain,
    Executable,
}

#[derive(Default)]
pub(crate) struct Files {
    content: Manifest,
    /// The keys of the executable files.
    executable: BTreeSet<String>,
    /// Every directory that the keys need.
    directories: BTreeSet<String>,
}

impl Files {
    /// A later layer's file wins, and only its own layer can mark it as executable. This may read from the disk.
    pub(crate) fn merge(layers: &[Manifest]) -> anyhow::Result<Self> {
        let mut files = Self::default();
        for layer in layers {
            files.executable.retain(|key| layer.get(key).is_none());
            files.executable.extend(executable_keys(layer)?);
            files.content =
                if files.content.is_empty() { layer.clone() } else { files.content.apply(layer.snapshot()) };
        }
        // The list of executable keys does not become a file itself.
        files.content = files.content.apply([Change::<Value> { key: executable::KEY.parse()?, value: None }]);

        for (key, _) in files.content.iter() {
            let key = key.as_str();
            check_path(key)?;
            for (slash_at, _) in key.match_indices('/') {
                let directory = &key[..slash_at];
                if !files.directories.contains(directory) {
                    files.directories.insert(directory.to_owned());
                }
            }
        }
        if let Some(key) = files.directories.iter().find(|key| files.content.get(key).is_some()) {
            bail!("keys collide: {key:?} would be both a file and a directory");
        }
        Ok(files)
    }

    pub(super) fn content(&self) -> &Manifest {
        &self.content
    }

    pub(super) fn kind_of(&self, key: &str) -> FileKind {
        if self.executable.contains(key) { FileKind::Executable } else { FileKind::Plain }
    }

    pub(super) fn directories(&self) -> &BTreeSet<String> {
        &self.directories
    }
}

/// The keys of `layer` that its own list marks as executable.
fn executable_keys(layer: &Manifest) -> anyhow::Result<Vec<String>> {
    let Some(list) = layer.get(executable::KEY) else { return Ok(Vec::new()) };
    ensure!(list.len() <= MAX_LIST_BYTES, "{} is larger than {MAX_LIST_BYTES} bytes", executable::KEY);
    let list = list.load()?;
    let list = std::str::from_utf8(&list).with_context(|| format!("{} is not UTF-8", executable::KEY))?;
    Ok(executable::keys_in(list).filter(|key| layer.get(key).is_some()).map(str::to_owned).collect())
}

/// Fails unless `key` can be the path of a file inside the directory.
fn check_path(key: &str) -> anyhow::Result<()> {
    if key.starts_with('/') || key.split('/').any(|name| name == "..") {
        bail!("the key {key:?} would leave the directory");
    }
    if key.split('/').any(|name| name.is_empty() || name == "." || name.len() > NAME_MAX_BYTES) {
        bail!(
            "the key {key:?} cannot be a file: a part of it is empty, \".\" or over {NAME_MAX_BYTES} bytes"
        );
    }
    ensure!(!key.starts_with(INSIDE_PREFIX), "the key {key:?} cannot be a file: its name is reserved");
    Ok(())
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    /// A layer in which the value of each key is its own name followed by `value`.
    pub(in crate::disk) fn layer(keys: &[impl AsRef<str>], value: &str) -> Manifest {
        Manifest::from_changes(
            keys.iter()
                .map(|key| Change::put(key.as_ref().parse().unwrap(), format!("{}{value}", key.as_ref()))),
        )
    }

    #[test]
    fn keys_that_cannot_be_files_are_refused() {
        let long = "x".repeat(256);
        for keys in [
            &["../a"][..],
            &["/a"],
            &["a/../../b"],
            &["a//b"],
            &["a/"],
            &["./a"],
            &[".deltafan-state-1/claimed"],
            &[&long],
            &["a", "a/b/c"],
        ] {
            assert!(Files::merge(&[layer(keys, "")]).is_err(), "{keys:?}");
        }
        assert!(Files::merge(&[layer(&["a"], ""), layer(&["a/b"], "")]).is_err());
        assert!(Files::merge(&[layer(&["a", "a.b/c", "..a", "-rf", "规则/b c"], "")]).is_ok());
    }

    #[test]
    fn a_file_is_executable_only_by_the_word_of_its_own_layer() {
        let listing = |layer: Manifest, list: &'static str| {
            layer.apply([Change::put(executable::KEY.parse().unwrap(), list)])
        };
        let base = listing(layer(&["a", "b", "c", "d"], "1"), "\u{feff}a\r\n\r\nb");
        let files = Files::merge(&[base, listing(layer(&["b", "d"], "2"), "c\nd\n")]).unwrap();
        assert_eq!(["a", "d"].map(|key| files.kind_of(key)), [FileKind::Executable; 2]);
        assert_eq!(["b", "c"].map(|key| files.kind_of(key)), [FileKind::Plain; 2]);
        assert!(files.content == layer(&["a", "c"], "1").apply(layer(&["b", "d"], "2").snapshot()));
    }
}
