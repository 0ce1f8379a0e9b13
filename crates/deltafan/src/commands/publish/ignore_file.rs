//! Reads `.deltafanignore`, which has the syntax of `.gitignore`.

use std::fs;
use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Context as _, Result, ensure};
use ignore::gitignore::{Gitignore, GitignoreBuilder};

pub(super) const NAME: &str = ".deltafanignore";

/// The rules of `dir`, if it has any. They match paths relative to `dir`.
///
/// A file that cannot be understood is an error, because ignoring it would publish what it names.
pub(super) fn read(dir: &Path) -> Result<Option<Gitignore>> {
    let path = dir.join(NAME);
    if fs::symlink_metadata(&path).is_err_and(|error| error.kind() == ErrorKind::NotFound) {
        return Ok(None);
    }
    let read = || {
        ensure!(fs::metadata(&path)?.is_file(), "it is not a file");
        parse(&fs::read_to_string(&path)?)
    };
    read().map(Some).with_context(|| format!("cannot use {}", path.display()))
}

fn parse(text: &str) -> Result<Gitignore> {
    ensure!(!text.contains('\0'), "it is not UTF-8 text");
    let mut rules = GitignoreBuilder::new(".");
    for (index, line) in text.lines().flat_map(|line| line.split('\r')).enumerate() {
        // Git matches nothing with an indented pattern, or with one that starts with `./`. Here that would
        // publish what the user meant to keep back, so both forms are accepted.
        let line = line.trim_start_matches('\u{feff}').trim_start();
        let line = if line.ends_with("\\ ") { line } else { line.trim_end() };
        let (sign, pattern) = line.split_at(usize::from(line.starts_with('!')));
        let pattern = pattern.strip_prefix('.').filter(|rest| rest.starts_with('/')).unwrap_or(pattern);
        rules.add_line(None, &format!("{sign}{pattern}")).with_context(|| format!("line {}", index + 1))?;
    }
    Ok(rules.build()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rules_hold_however_the_file_was_saved() {
        for text in [
            "secret.key\n*.bak\n",
            "\u{feff}secret.key\r\n\r\n# backups\r\n*.bak",
            "secret.key\r*.bak\r",
            "  ./secret.key \t\n\t*.bak\u{a0}\n",
        ] {
            let rules = parse(text).unwrap();
            let ignored =
                ["secret.key", "sub/a.bak", "a.conf"].map(|name| rules.matched(name, false).is_ignore());
            assert_eq!(ignored, [true, true, false], "{text:?}");
        }
    }

    #[test]
    fn broken_pattern_is_refused_with_its_line() {
        let error = parse("a\n[z-a]\n").unwrap_err();
        assert!(format!("{error:#}").contains("line 2"), "{error:#}");
    }
}
