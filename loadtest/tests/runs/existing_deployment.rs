use std::fs;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::unix::process::CommandExt;
use std::process::{Child, Stdio};
use std::thread;

use reqwest::Method;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{command, passes, results};

struct Server(Child);

impl Server {
    /// The server, and the addresses that it announced.
    fn start(role: &str, arguments: &str) -> (Self, Vec<String>) {
        let mut server = Self(command(arguments).arg0(role).stdout(Stdio::piped()).spawn().unwrap());
        let line = BufReader::new(server.0.stdout.as_mut().unwrap()).lines().next().unwrap().unwrap();
        (server, line.split(' ').filter_map(|word| Some(word.split_once('=')?.1.to_owned())).collect())
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.0.kill().unwrap();
        self.0.wait().unwrap();
    }
}

struct Deployment {
    servers: Vec<Server>,
    center: String,
    relay: String,
    directory: TempDir,
}

impl Deployment {
    fn start() -> Self {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().display().to_string();
        let arguments = format!("--data {path}/center --http 127.0.0.1:0 --quic 127.0.0.1:0");
        let (center, addresses) = Server::start("deltafan-center", &arguments);
        let mut deployment =
            Self { servers: vec![center], center: addresses[0].clone(), relay: String::new(), directory };
        let issued = deployment.call(Method::POST, "tokens", Some(json!({"role": "relay"})));
        fs::write(format!("{path}/token"), issued["token"].as_str().unwrap()).unwrap();
        let arguments = format!(
            "--data {path}/relay --center {} --token-file {path}/token --region r --listen 127.0.0.1:0",
            addresses[1]
        );
        let (relay, addresses) = Server::start("deltafan-relay", &arguments);
        deployment.servers.push(relay);
        deployment.relay = addresses[0].clone();
        deployment
    }

    #[tokio::main(flavor = "current_thread")]
    async fn call(&self, method: Method, path: &str, body: Option<Value>) -> Value {
        let token = fs::read_to_string(self.directory.path().join("center/admin.token")).unwrap();
        let client = reqwest::Client::builder().no_proxy().build().unwrap();
        let request =
            client.request(method, format!("http://{}/v1/{path}", self.center)).bearer_auth(token.trim());
        let request = request.body(body.map(|body| body.to_string()).unwrap_or_default());
        request.send().await.unwrap().error_for_status().unwrap().json().await.unwrap()
    }

    fn flags(&self, relay: &str) -> String {
        let token_file = self.directory.path().join("center/admin.token");
        format!(
            "--url http://{} --token-file {} --relay http://{relay} --rounds 3",
            self.center,
            token_file.display()
        )
    }
}

/// A proxy that passes whatever the relay sends about version 2 through `tamper`.
fn tampering_proxy(relay: String, tamper: fn(&[u8]) -> Vec<u8>) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    thread::spawn(move || {
        for mut edge in listener.incoming().map(Result::unwrap) {
            let mut relay = TcpStream::connect(&relay).unwrap();
            let (mut from_edge, mut to_relay) = (edge.try_clone().unwrap(), relay.try_clone().unwrap());
            thread::spawn(move || io::copy(&mut from_edge, &mut to_relay));
            thread::spawn(move || {
                let mut buffer = [0; 4096];
                while let Ok(length @ 1..) = relay.read(&mut buffer) {
                    let bytes = &buffer[..length];
                    let is_target = String::from_utf8_lossy(bytes).contains(r#""version":2,"#);
                    edge.write_all(&if is_target { tamper(bytes) } else { bytes.to_vec() })?;
                }
                edge.shutdown(Shutdown::Both)
            });
        }
    });
    address
}

fn run_through(tamper: fn(&[u8]) -> Vec<u8>, flags: &str) -> Value {
    let deployment = Deployment::start();
    // The first run waits until the relay is ready, so that the second can be impatient.
    passes(&format!("{} --edges 1", deployment.flags(&deployment.relay)), &[]);
    let proxy = tampering_proxy(deployment.relay.clone(), tamper);
    results(&format!("{} --edges 1 {flags}", deployment.flags(&proxy)), 1)
}

#[test]
fn two_runs_share_a_deployment_and_leave_nothing_of_their_own() {
    let deployment = Deployment::start();
    deployment.call(Method::PUT, "channels/theirs/keys/k", Some(json!(1)));
    let arguments = format!("{} --edges 50 --channels 2", deployment.flags(&deployment.relay));
    thread::scope(|scope| {
        scope.spawn(|| passes(&arguments, &["last_ack_ms.p50"]));
        passes(&arguments, &["last_ack_ms.p50"]);
    });

    let channels = deployment.call(Method::GET, "channels", None);
    let names: Vec<_> =
        channels["channels"].as_array().unwrap().iter().map(|info| &info["channel"]).collect();
    assert_eq!(names, ["theirs"]);
    let tokens = deployment.call(Method::GET, "tokens?role=edge", None);
    let revoked: Vec<_> =
        tokens["tokens"].as_array().unwrap().iter().map(|info| info["revoked_at"].is_string()).collect();
    assert_eq!(revoked, [true, true]);
}

#[test]
fn lost_update_fails_the_run() {
    assert_eq!(run_through(|_| Vec::new(), "--timeout 3s")["lost"], 1);
}

#[test]
fn repeated_update_fails_the_run() {
    assert_eq!(run_through(|bytes| bytes.repeat(2), "")["repeated"], 1);
}

#[test]
fn changed_value_fails_the_run() {
    let change_a_letter = |bytes: &[u8]| {
        let mut bytes = bytes.to_vec();
        let inside_the_value = bytes.len() - 20;
        bytes[inside_the_value] = b'-';
        bytes
    };
    assert_eq!(run_through(change_a_letter, "")["wrong"], 1);
}
