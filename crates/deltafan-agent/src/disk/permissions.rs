//! `--file-mode`, `--mode` and `--owner`: who may read what the agent writes.

use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::Path;
use std::str::FromStr;

use glob::{MatchOptions, Pattern};
use nix::unistd::{Group, User};
use rustix::fs::{Access, AtFlags, CWD, XattrFlags, accessat, fgetxattr, fsetxattr};
use rustix::process::geteuid;

use super::files::FileKind;

const DEFAULT_ACL: &str = "system.posix_acl_default";
const SET_GROUP_ID: u32 = 0o2000;
const STICKY: u32 = 0o1000;
/// The largest value that Linux allows for an extended attribute.
const MAX_ACL_BYTES: usize = 64 << 10;
const ALL_MODE_BITS: u32 = 0o7777;
const ALL_FOR_OWNER: u32 = 0o700;
const READ_FOR_ALL: u32 = 0o444;
const READ_FOR_GROUP_AND_OTHERS: u32 = 0o044;

/// Gives `mode` with an `x` beside each of its `r` bits.
fn executable_by_readers(mode: u32) -> u32 {
    mode | ((mode & READ_FOR_ALL) >> 2)
}

#[derive(Debug)]
pub(crate) struct Permissions {
    file_mode: u32,
    rules: Vec<ModeRule>,
    owner: Owner,
}

/// `--owner`. A part that is `None` is left as the system sets it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Owner {
    user: Option<u32>,
    group: Option<u32>,
}

/// One `--mode`.
#[derive(Clone, Debug)]
pub(crate) struct ModeRule {
    glob: Pattern,
    mode: u32,
}

impl FromStr for ModeRule {
    type Err = String;

    /// As in `.gitignore`, a glob without a slash matches a name at any depth.
    fn from_str(text: &str) -> Result<Self, String> {
        let (glob, mode) = text
            .rsplit_once('=')
            .filter(|(glob, _)| !glob.is_empty())
            .ok_or("expected GLOB=MODE, such as '*.key=0600'")?;
        if glob.contains('{') {
            return Err("a glob has no braces; give --mode once for each of the names".into());
        }
        let any_depth = if glob.trim_end_matches('/').contains('/') { "" } else { "**/" };
        let below = if glob.ends_with('/') { "**" } else { "" };
        let glob = format!("{any_depth}{}{below}", glob.trim_start_matches("./").trim_start_matches('/'));
        Ok(Self { glob: Pattern::new(&glob).map_err(|error| error.msg)?, mode: parse_file_mode(mode)? })
    }
}

impl Permissions {
    pub(crate) fn new(file_mode: u32, rules: Vec<ModeRule>, owner: Owner) -> Self {
        Self { file_mode, rules, owner }
    }

    pub(super) fn set_on_file(&self, file: &File, key: &str, kind: FileKind) -> io::Result<()> {
        self.set_owner(file)?;
        file.set_permissions(fs::Permissions::from_mode(self.mode_of(key, kind)))
    }

    /// Lets whoever may read any file enter the directory, and takes no right away.
    pub(super) fn set_on_directory(&self, directory: &File) -> io::Result<()> {
        let found = directory.metadata()?;
        let any_file_mode = self.rules.iter().fold(self.file_mode, |all, rule| all | rule.mode);
        let for_readers = executable_by_readers(any_file_mode & READ_FOR_GROUP_AND_OTHERS);
        let mode = found.mode() | ALL_FOR_OWNER | for_readers;
        if !self.has_owner(&found) {
            self.set_owner(directory)?;
        }
        if mode == found.mode() {
            Ok(())
        } else {
            directory.set_permissions(fs::Permissions::from_mode(mode))
        }
    }

    /// Makes new files in `stage` start as they would in `directory`, with its group and its default ACL.
    pub(super) fn inherit(&self, stage: &File, directory: &File) -> io::Result<()> {
        let found = directory.metadata()?;
        // The change of group may fail, because only root and the group's members can make it.
        if found.mode() & SET_GROUP_ID != 0 && fchown(stage, None, Some(found.gid())).is_ok() {
            stage.set_permissions(fs::Permissions::from_mode(SET_GROUP_ID | ALL_FOR_OWNER))?;
        }
        let mut acl = vec![0; MAX_ACL_BYTES];
        if let Ok(len) = fgetxattr(directory, DEFAULT_ACL, &mut acl[..]) {
            fsetxattr(stage, DEFAULT_ACL, &acl[..len], XattrFlags::empty())?;
        }
        Ok(())
    }

    /// Whether the file has the mode and the owner that the agent would give it.
    pub(super) fn are_right_on(&self, file: &Metadata, key: &str, kind: FileKind) -> bool {
        file.mode() & ALL_MODE_BITS == self.mode_of(key, kind) && self.has_owner(file)
    }

    /// Whether the file belongs to the agent's user or to `--owner`, so that the agent may have written it.
    pub(super) fn is_own(&self, found: &Metadata) -> bool {
        [Some(geteuid().as_raw()), self.owner.user].contains(&Some(found.uid()))
    }

    /// Whether the file is another user's, and the agent has no right to remove it.
    pub(super) fn is_out_of_reach(&self, path: &Path, found: &Metadata, parent: &Metadata) -> bool {
        let is_closed = || {
            accessat(CWD, path, Access::READ_OK | Access::WRITE_OK | Access::EXEC_OK, AtFlags::EACCESS)
                .is_err()
        };
        let is_foreign = |file: &Metadata| file.uid() != geteuid().as_raw();
        let is_sticky = parent.mode() & STICKY != 0 && is_foreign(parent) && !geteuid().is_root();
        is_foreign(found) && (is_sticky || (found.is_dir() && is_closed()))
    }

    fn mode_of(&self, key: &str, kind: FileKind) -> u32 {
        let options = MatchOptions { require_literal_separator: true, ..MatchOptions::new() };
        match (self.rules.iter().rfind(|rule| rule.glob.matches_with(key, options)), kind) {
            (Some(rule), _) => rule.mode,
            (None, FileKind::Executable) => executable_by_readers(self.file_mode),
            (None, FileKind::Plain) => self.file_mode,
        }
    }

    fn has_owner(&self, found: &Metadata) -> bool {
        self.owner.user.is_none_or(|user| user == found.uid())
            && self.owner.group.is_none_or(|group| group == found.gid())
    }

    fn set_owner(&self, file: &File) -> io::Result<()> {
        if self.owner == Owner::default() {
            return Ok(());
        }
        fchown(file, self.owner.user, self.owner.group)
            .map_err(|error| io::Error::new(error.kind(), format!("cannot apply --owner: {error}")))
    }
}

pub(crate) fn parse_file_mode(text: &str) -> Result<u32, String> {
    match u32::from_str_radix(text, 8) {
        Ok(mode @ 0o400..=0o777) => Ok(mode),
        _ => Err("expected an octal mode that its owner can read, such as 0640".into()),
    }
}

pub(crate) fn parse_owner(text: &str) -> Result<Owner, String> {
    let (user, group) = text.split_once(':').unwrap_or((text, ""));
    Ok(Owner {
        user: look_up("user", user, |name| Ok(User::from_name(name)?.map(|user| user.uid.as_raw())))?,
        group: look_up("group", group, |name| Ok(Group::from_name(name)?.map(|group| group.gid.as_raw())))?,
    })
}

/// Gives the id of a user or a group. `find` asks the system's name service, so that accounts in LDAP or systemd are found too.
fn look_up(
    kind: &str,
    name: &str,
    find: fn(&str) -> nix::Result<Option<u32>>,
) -> Result<Option<u32>, String> {
    if name.is_empty() {
        return Ok(None);
    }
    if let Ok(id) = name.parse() {
        return Ok(Some(id));
    }
    match find(name) {
        Ok(None) => Err(format!("this system has no {kind} {name:?}; give its number instead")),
        found => found.map_err(|error| format!("cannot look up the {kind} {name:?}: {error}")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn owner_is_read_as_chown_reads_it() {
        assert_eq!(parse_owner("root:12"), Ok(Owner { user: Some(0), group: Some(12) }));
        assert_eq!(parse_owner(":12"), Ok(Owner { user: None, group: Some(12) }));
        assert_eq!(parse_owner("12:root"), Ok(Owner { user: Some(12), group: Some(0) }));
        assert!(parse_owner(":no-such-group").unwrap_err().contains("no group"));
        assert!(parse_owner("no-such-user").unwrap_err().contains("no-such-user"));
    }

    #[test]
    fn the_last_matching_rule_gives_the_mode_and_the_rest_follow_the_publisher() {
        let rules = ["*.key=0600", "bin/*=750", "/top=0604", "private/=400", "open.key=0644"]
            .map(|rule| rule.parse().unwrap());
        let permissions = Permissions::new(0o640, rules.into(), Owner::default());
        for (key, kind, mode) in [
            ("a/b.key", FileKind::Executable, 0o600),
            ("open.key", FileKind::Plain, 0o644),
            ("bin/run", FileKind::Plain, 0o750),
            ("bin/deeper/run", FileKind::Plain, 0o640),
            ("top", FileKind::Plain, 0o604),
            ("a/top", FileKind::Executable, 0o750),
            ("a/private/b/c", FileKind::Plain, 0o400),
        ] {
            assert_eq!(permissions.mode_of(key, kind), mode, "{key}");
        }
        for bad in ["0600", "=0600", "a=rw", "[a=0600", "*.{key,pem}=0600"] {
            assert!(bad.parse::<ModeRule>().is_err(), "{bad}");
        }
    }

    #[test]
    fn file_mode_is_octal_without_special_bits() {
        assert_eq!(parse_file_mode("644"), Ok(0o644));
        for bad in ["4755", "0200", "rw", "999"] {
            assert!(parse_file_mode(bad).is_err(), "{bad}");
        }
    }
}
