//! Running a test again in a mount namespace of its own, where it is root and no mount can outlive it.

use super::command;

const INSIDE: &str = "IN_OWN_MOUNT_NAMESPACE";

/// An ordinary user needs subordinate ids and `newuidmap`, as rootless containers do.
pub(crate) async fn as_root_of_own_mounts(body: impl Future<Output = ()>) {
    if std::env::var_os(INSIDE).is_some() {
        return body.await;
    }
    let mut unshare = command("unshare", &["--mount"]);
    if !rustix::process::geteuid().is_root() {
        unshare.args(["--map-root-user", "--map-auto"]);
    }
    unshare.arg(std::env::current_exe().unwrap()).env(INSIDE, "1");
    // Not under `Run`'s patience, so that it is the inner test that fails, with its own message.
    let output = unshare.args(["--exact", std::thread::current().name().unwrap()]).output().unwrap();
    let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(said.contains("test result: ok. 1 passed"), "{said}");
}
