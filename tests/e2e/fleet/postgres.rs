//! A PostgreSQL server of the test's own, from Debian's package.

use std::fs::{self, File};
use std::net::Ipv4Addr;
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU16, Ordering};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, geteuid, kill_process};
use tempfile::TempDir;
use tokio_postgres::{Client, NoTls};

const START_TIMEOUT: Duration = Duration::from_secs(45);
const ACCESS_RULES: &str = "local all,replication all trust\nhost all all 127.0.0.0/8 scram-sha-256\n";

/// Has the database `deltafan`, owned by the ordinary user `deltafan`. Stopped when dropped.
pub(crate) struct Postgres {
    pub(crate) host: Ipv4Addr,
    pub(crate) port: u16,
    server: Option<Child>,
    pooler: Option<Child>,
    dir: TempDir,
}

impl Postgres {
    pub(crate) async fn start() -> Self {
        let mut postgres = Self::prepare();
        let mut initdb = postgres.program("initdb");
        initdb.args([
            "--no-sync",
            "--no-locale",
            "--encoding=UTF8",
            "--username=postgres",
            "--wal-segsize=1",
            "data",
        ]);
        assert!(initdb.status().unwrap().success(), "{}", postgres.log());
        fs::write(postgres.dir.path().join("data/pg_hba.conf"), ACCESS_RULES).unwrap();
        postgres.start_again().await;
        let admin = postgres.connect_as("postgres").await.unwrap();
        admin.batch_execute("CREATE USER deltafan PASSWORD 'hunter2'").await.unwrap();
        admin.batch_execute("CREATE DATABASE deltafan OWNER deltafan STRATEGY file_copy").await.unwrap();
        postgres
    }

    /// A streaming copy of this server, which takes no writes until it is promoted.
    pub(crate) async fn start_replica(&self) -> Self {
        let mut replica = Self::prepare();
        let mut copy = replica.program("pg_basebackup");
        copy.args([
            "-D",
            "data",
            "-R",
            "-c",
            "fast",
            "--no-sync",
            "-U",
            "postgres",
            "-p",
            &self.port.to_string(),
        ]);
        assert!(copy.arg("-h").arg(self.dir.path()).status().unwrap().success(), "{}", replica.log());
        replica.start_again().await;
        replica
    }

    /// The server cannot pick a port, and must keep one across a restart. So it gets a loopback
    /// address that no other test process has.
    fn prepare() -> Self {
        static NEXT_PORT: AtomicU16 = AtomicU16::new(15_432);
        let [_, high, middle, low] = std::process::id().to_be_bytes();
        let dir = TempDir::new().unwrap();
        give_to_server(dir.path());
        let host = Ipv4Addr::new(127, high + 128, middle, low);
        Self { host, port: NEXT_PORT.fetch_add(1, Ordering::Relaxed), server: None, pooler: None, dir }
    }

    /// Starts a stopped server, and waits until it takes connections.
    pub(crate) async fn start_again(&mut self) {
        let mut server = self.program("postgres");
        server.args(["-D", "data", "-h", &self.host.to_string(), "-p", &self.port.to_string()]);
        // Only processes crash in these tests, never the machine.
        server.args([
            "-c",
            "fsync=off",
            "-c",
            "shared_buffers=16MB",
            "-c",
            "dynamic_shared_memory_type=mmap",
        ]);
        self.server = Some(server.arg("-k").arg(self.dir.path()).spawn().unwrap());
        let started = Instant::now();
        while self.connect_as("postgres").await.is_err() {
            let is_running = self.server.as_mut().unwrap().try_wait().unwrap().is_none();
            assert!(is_running && started.elapsed() < START_TIMEOUT, "{}", self.log());
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }

    /// Ends the server and its sessions at once, with no checkpoint.
    pub(crate) fn crash(&mut self) {
        if let Some(mut server) = self.server.take() {
            let _ = kill_process(Pid::from_child(&server), Signal::QUIT);
            let _ = server.wait();
        }
    }

    /// Restarts with this certificate, and from then on refuses sessions without TLS.
    pub(crate) async fn require_tls(&mut self, certificate_pem: &str, key_pem: &str) {
        let data = self.dir.path().join("data");
        for (name, pem) in [("server.crt", certificate_pem), ("server.key", key_pem)] {
            fs::write(data.join(name), pem).unwrap();
            fs::set_permissions(data.join(name), fs::Permissions::from_mode(0o600)).unwrap();
            give_to_server(&data.join(name));
        }
        fs::write(data.join("pg_hba.conf"), ACCESS_RULES.replace("host ", "hostssl ")).unwrap();
        fs::write(data.join("postgresql.auto.conf"), "ssl = on\n").unwrap();
        self.crash();
        self.start_again().await;
    }

    /// After [`Self::require_tls`]: restarts, and also asks each client for a certificate from this authority.
    pub(crate) async fn require_client_certificate(&mut self, authority_pem: &str) {
        let data = self.dir.path().join("data");
        fs::write(data.join("clients.crt"), authority_pem).unwrap();
        give_to_server(&data.join("clients.crt"));
        let rules = ACCESS_RULES.replace("host ", "hostssl ").replace("256", "256 clientcert=verify-ca");
        fs::write(data.join("pg_hba.conf"), rules).unwrap();
        fs::write(data.join("postgresql.auto.conf"), "ssl = on\nssl_ca_file = 'clients.crt'\n").unwrap();
        self.crash();
        self.start_again().await;
    }

    /// Starts PgBouncer in transaction mode, with one session for all its clients. Returns the URL through it.
    pub(crate) async fn start_pgbouncer(&mut self) -> String {
        let (host, port, pooled_port) = (self.host, self.port, self.port + 1000);
        let settings = format!(
            "[databases]\ndeltafan = host={host} port={port} user=deltafan password=hunter2\n\
             [pgbouncer]\nlisten_addr = {host}\nlisten_port = {pooled_port}\nunix_socket_dir =\n\
             auth_type = any\npool_mode = transaction\ndefault_pool_size = 1\n"
        );
        fs::write(self.dir.path().join("pgbouncer.ini"), settings).unwrap();
        give_to_server(&self.dir.path().join("pgbouncer.ini"));
        self.pooler = Some(self.program("/usr/sbin/pgbouncer").arg("pgbouncer.ini").spawn().unwrap());
        let (url, started) = (Self::url_of(&format!("{host}:{pooled_port}")), Instant::now());
        while tokio_postgres::connect(&url, NoTls).await.is_err() {
            assert!(started.elapsed() < START_TIMEOUT, "{}", self.log());
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        url
    }

    /// Whether libpq, in `psql`, gets in with this URL.
    pub(crate) fn admits_psql(&self, url: &str) -> bool {
        let mut psql = Command::new(programs_dir().join("psql"));
        psql.env_clear()
            .env("HOME", self.dir.path())
            .args([url, "-c", "SELECT"])
            .output()
            .unwrap()
            .status
            .success()
    }

    /// `HOST:PORT`.
    pub(crate) fn address(&self) -> String {
        format!("{}:{}", self.host, self.port)
    }

    pub(crate) fn url(&self) -> String {
        Self::url_of(&self.address())
    }

    /// The URL of the database on these hosts, such as a proxy's `HOST:PORT`.
    pub(crate) fn url_of(hosts: &str) -> String {
        format!("postgres://deltafan:hunter2@{hosts}/deltafan")
    }

    /// A session as the database's owner.
    pub(crate) async fn client(&self) -> Client {
        self.connect_as("deltafan").await.unwrap()
    }

    pub(crate) async fn as_superuser(&self, statements: &str) {
        self.connect_as("postgres").await.unwrap().batch_execute(statements).await.unwrap();
    }

    /// The database as plain SQL statements.
    pub(crate) fn dump(&self) -> String {
        let mut dump = self.program("pg_dump");
        dump.args(["--inserts", "--no-owner", "-U", "deltafan", "-p", &self.port.to_string(), "-h"]);
        let output = dump.arg(self.dir.path()).stdout(Stdio::piped()).output().unwrap();
        assert!(output.status.success(), "{}", self.log());
        let is_statement = |line: &&str| !line.is_empty() && !line.starts_with(['\\', '-']);
        String::from_utf8(output.stdout)
            .unwrap()
            .lines()
            .filter(is_statement)
            .flat_map(|line| [line, "\n"])
            .collect()
    }

    async fn connect_as(&self, user: &str) -> Result<Client, tokio_postgres::Error> {
        let mut config = tokio_postgres::Config::new();
        let (client, connection) =
            config.host_path(self.dir.path()).port(self.port).user(user).connect(NoTls).await?;
        tokio::spawn(connection);
        Ok(client)
    }

    fn program(&self, name: &str) -> Command {
        let log = || File::options().create(true).append(true).open(self.dir.path().join("log")).unwrap();
        let mut command = Command::new(programs_dir().join(name));
        command.env_clear().current_dir(self.dir.path()).stdout(log()).stderr(log());
        if let Some((user, group)) = unprivileged_ids() {
            command.uid(user).gid(group);
        }
        command
    }

    fn log(&self) -> String {
        fs::read_to_string(self.dir.path().join("log")).unwrap_or_default()
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        if let Some(mut pooler) = self.pooler.take() {
            let _ = (pooler.kill(), pooler.wait());
        }
        self.crash();
        if std::thread::panicking() {
            eprintln!("---- postgres ----\n{:.6000}", self.log());
        }
    }
}

fn programs_dir() -> PathBuf {
    let releases = fs::read_dir("/usr/lib/postgresql").expect("Debian's postgresql package is installed");
    let dirs = releases.map(|release| release.unwrap().path().join("bin"));
    dirs.filter(|dir| dir.join("initdb").exists()).max().expect("Debian's postgresql package is installed")
}

/// PostgreSQL refuses to run as root, so root runs it as the user that the package made.
fn unprivileged_ids() -> Option<(u32, u32)> {
    let id = |flag| {
        let output = Command::new("id").args([flag, "postgres"]).output().unwrap();
        String::from_utf8(output.stdout).unwrap().trim().parse().unwrap()
    };
    geteuid().is_root().then(|| (id("-u"), id("-g")))
}

fn give_to_server(path: &Path) {
    if let Some((user, group)) = unprivileged_ids() {
        chown(path, Some(user), Some(group)).unwrap();
    }
}
