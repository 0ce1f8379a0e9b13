//! A real HTTP proxy that asks for a password, and connects only to the ports that it is given.

use std::net::SocketAddr;

use tempfile::TempDir;

use super::{Process, command, free_port};

pub(crate) struct Tinyproxy {
    pub(crate) process: Process,
    port: u16,
    _dir: TempDir,
}

impl Tinyproxy {
    /// Allows CONNECT to the port of each `IP:PORT`. Waits until it accepts connections.
    pub(crate) async fn start(targets: &[&str]) -> Self {
        let port_of = |target: &&str| target.parse::<SocketAddr>().unwrap().port();
        let allowed: String =
            targets.iter().map(|target| format!("ConnectPort {}\n", port_of(target))).collect();
        let dir = TempDir::new().unwrap();
        let port = free_port();
        let file = dir.path().join("tinyproxy.conf");
        let settings =
            format!("Port {port}\nListen 127.0.0.1\nLogLevel Info\nBasicAuth ann s3cret\n{allowed}");
        std::fs::write(&file, settings).unwrap();
        let mut process =
            Process::spawn("tinyproxy", command("tinyproxy", &["-d", "-c", file.to_str().unwrap()]));
        process.prints("Accepting connections").await;
        Self { process, port, _dir: dir }
    }

    /// The value for `HTTPS_PROXY`, with the password `s3cret`.
    pub(crate) fn url(&self) -> String {
        format!("http://ann:s3cret@127.0.0.1:{}", self.port)
    }

    /// How often it has been asked to connect to `HOST:PORT`.
    pub(crate) fn requests_for(&self, target: &str) -> usize {
        self.process.stdout().matches(&format!("CONNECT {target} ")).count()
    }
}
