//! `--file-mode` and `--owner`: who may read what the agent writes.

use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};

use nix::unistd::{Group, User};

#[derive(Clone, Copy, Debug)]
pub(super) struct Permissions {
    pub(super) file_mode: u32,
    pub(super) owner: Owner,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Owner {
    user: Option<u32>,
    group: Option<u32>,
}

impl Permissions {
    pub(super) fn set_on_file(&self, file: &File) -> io::Result<()> {
        set(file, self.owner, self.file_mode)
    }

    pub(super) fn set_on_directory(&self, directory: &File) -> io::Result<()> {
        let inherited_setgid = directory.metadata()?.mode() & 0o2000;
        set(directory, self.owner, self.directory_mode() | inherited_setgid)
    }

    /// A new tree keeps the owner and mode of the directory that it replaces, which an operator may have set.
    pub(super) fn set_on_successor(&self, directory: &File, predecessor: &Metadata) -> io::Result<()> {
        // Only root can give a directory away; anyone else keeps it, and the swap still works.
        let _ = fchown(directory, None, Some(predecessor.gid()));
        let _ = fchown(directory, Some(predecessor.uid()), None);
        set(directory, self.owner, self.directory_mode() | predecessor.mode() & 0o7777)
    }

    pub(super) fn hold_for(&self, file: &Metadata) -> bool {
        file.mode() & 0o7777 == self.file_mode
            && self.owner.user.is_none_or(|user| user == file.uid())
            && self.owner.group.is_none_or(|group| group == file.gid())
    }

    /// Whoever may read the files may enter the directories.
    fn directory_mode(&self) -> u32 {
        let readers = self.file_mode & 0o044;
        0o700 | readers | readers >> 2
    }
}

fn set(file: &File, owner: Owner, mode: u32) -> io::Result<()> {
    if owner != Owner::default() {
        fchown(file, owner.user, owner.group)
            .map_err(|error| io::Error::new(error.kind(), format!("cannot apply --owner: {error}")))?;
    }
    file.set_permissions(fs::Permissions::from_mode(mode))
}

pub(super) fn parse_file_mode(text: &str) -> Result<u32, String> {
    match u32::from_str_radix(text, 8) {
        Ok(mode @ 0o400..=0o777) => Ok(mode),
        _ => Err("expected an octal mode that its owner can read, such as 0640".into()),
    }
}

pub(super) fn parse_owner(text: &str) -> Result<Owner, String> {
    let (user, group) = text.split_once(':').unwrap_or((text, ""));
    Ok(Owner {
        user: look_up("user", user, |name| Ok(User::from_name(name)?.map(|user| user.uid.as_raw())))?,
        group: look_up("group", group, |name| Ok(Group::from_name(name)?.map(|group| group.gid.as_raw())))?,
    })
}

/// `find` asks the system's name service, so that accounts in LDAP or systemd are found too.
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
    fn file_mode_is_octal_without_special_bits() {
        assert_eq!(parse_file_mode("644"), Ok(0o644));
        for bad in ["4755", "0200", "rw", "999"] {
            assert!(parse_file_mode(bad).is_err(), "{bad}");
        }
    }
}
