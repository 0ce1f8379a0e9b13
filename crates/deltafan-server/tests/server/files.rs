use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use deltafan_server::files::{DirLock, create_private_dir, write_atomically};

fn mode(path: &Path) -> u32 {
    fs::metadata(path).unwrap().permissions().mode() & 0o777
}

#[test]
fn written_file_is_private_and_replaces_a_crashs_leftover() {
    let root = tempfile::tempdir().unwrap();
    let dir = root.path().join("a/b");
    create_private_dir(&dir).unwrap();
    fs::write(dir.join("state.partial"), "a longer leftover").unwrap();
    write_atomically(&dir.join("state"), b"new").unwrap();
    assert_eq!(fs::read(dir.join("state")).unwrap(), b"new");
    assert_eq!((mode(&dir), mode(&dir.join("state"))), (0o700, 0o600));
    assert_eq!(fs::read_dir(&dir).unwrap().count(), 1);
}

#[test]
fn directory_has_one_holder_at_a_time() {
    let dir = tempfile::tempdir().unwrap();
    let first = DirLock::acquire(dir.path()).unwrap();
    assert!(DirLock::acquire(dir.path()).unwrap_err().to_string().contains("in use by another process"));
    drop(first);
    DirLock::acquire(dir.path()).unwrap();
}
