//! A real nginx, confined to a temporary directory.

use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::Path;

use rustix::process::{Pid, Signal, geteuid, kill_process_group};
use tempfile::TempDir;

use super::{Http, Process, command, eventually, free_port};

pub(crate) struct Nginx {
    pub(crate) process: Process,
    pub(crate) port: u16,
    dir: TempDir,
}

impl Nginx {
    /// Starts nginx with `http` inside its `http { }` block, and waits until it accepts connections.
    /// There, `{listen}` stands for its address and `{dir}` for its directory.
    pub(crate) async fn start(http: &str) -> Self {
        let (dir, port) = (TempDir::new().unwrap(), free_port());
        std::fs::set_permissions(dir.path(), PermissionsExt::from_mode(0o755)).unwrap();
        let prefix = dir.path().to_str().unwrap();
        let http = http.replace("{listen}", &format!("127.0.0.1:{port}")).replace("{dir}", prefix);
        std::fs::write(dir.path().join("nginx.conf"), configuration(prefix, &http)).unwrap();

        let mut nginx = command(program(), &["-p", prefix, "-c", "nginx.conf", "-e", "stderr"]);
        // A group of its own, so that its workers can be killed with it.
        nginx.process_group(0);
        let mut nginx = Self { process: Process::spawn("nginx", nginx), port, dir };
        eventually("nginx listens", async || {
            assert!(nginx.process.is_running(), "nginx exited");
            nginx.dir.path().join("nginx.pid").exists() && TcpStream::connect(("127.0.0.1", port)).is_ok()
        })
        .await;
        nginx
    }

    pub(crate) fn dir(&self) -> &Path {
        self.dir.path()
    }

    pub(crate) fn url(&self) -> String {
        format!("http://127.0.0.1:{}", self.port)
    }

    pub(crate) fn http(&self) -> Http {
        Http::new(&self.url())
    }

    /// A shell line that runs nginx with this configuration: `shell_line("-s reload")`.
    pub(crate) fn shell_line(&self, flags: &str) -> String {
        format!("{} -p '{}' -c nginx.conf -e stderr {flags}", program(), self.dir().display())
    }
}

impl Drop for Nginx {
    fn drop(&mut self) {
        if let Some(group) = Pid::from_raw(self.process.pid().cast_signed()) {
            let _ = kill_process_group(group, Signal::KILL);
        }
    }
}

/// Debian keeps nginx outside an ordinary user's `PATH`.
fn program() -> &'static str {
    if Path::new("/usr/sbin/nginx").exists() { "/usr/sbin/nginx" } else { "nginx" }
}

fn configuration(dir: &str, http: &str) -> String {
    // Otherwise root's workers become `nobody`, who cannot read the test's files.
    let user = if geteuid().is_root() { "user root;" } else { "" };
    let temp_paths: String = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|kind| format!("{kind}_temp_path {dir}/{kind}_temp;\n"))
        .concat();
    format!(
        "{user}\ndaemon off;\npid {dir}/nginx.pid;\nerror_log stderr;\n\
         events {{ worker_connections 1024; }}\n\
         http {{\naccess_log {dir}/access.log;\n{temp_paths}{http}\n}}\n"
    )
}
