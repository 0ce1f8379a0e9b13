//! How the command line finds and trusts a center, and how it treats its own output.

use std::process::Stdio;

use crate::fleet::{DELTAFAN, Fleet, Run, command};

#[tokio::test]
async fn token_file_works_however_it_was_saved() {
    let fleet = Fleet::start(0).await;
    let token = &fleet.admin_token;
    let run = async |text: String| {
        let mut relays = fleet.command(&["--token-file", &fleet.file("token", text), "relays"]);
        relays.env("DELTAFAN_TOKEN", "the flag wins");
        Run::of(relays).await
    };
    for text in [token.clone(), format!("\u{feff}{token}\r\n"), format!("\n\n  {token} \t\n\n")] {
        run(text).await.ok();
    }
    run("\r\n".into()).await.exits(1).says("no token");
    let twice = run(format!("{token}\n{token}\n")).await.exits(1).says("more than one");
    assert!(!twice.stderr.contains(token));
}

#[tokio::test]
async fn missing_token_says_where_to_find_one() {
    let fleet = Fleet::start(0).await;
    Run::of(command(DELTAFAN, &["relays", "--url", &fleet.center.url()])).await.exits(2).says("admin.token");
}

#[tokio::test]
async fn dead_center_is_passed_over() {
    let fleet = Fleet::start(0).await;
    let dead = tokio::net::TcpSocket::new_v4().unwrap();
    dead.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let mut put = fleet.command(&["put", "c", "k", "v", "--retry-for", "0s"]);
    put.env("DELTAFAN_URL", format!("http://{}, {}/", dead.local_addr().unwrap(), fleet.center.url()));
    Run::of(put).await.ok();
}

#[tokio::test]
async fn center_with_a_private_ca_is_trusted_only_through_the_ca_file() {
    let fleet = Fleet::builder().tls().start(0).await;
    let mut untrusting = fleet.command(&["put", "c", "k", "v", "--retry-for", "0s"]);
    untrusting.env_remove("DELTAFAN_CA_FILE");
    Run::of(untrusting).await.exits(1).says("certificate");
    fleet.cli(&["put", "c", "k", "v"]).await.ok().says("published version 1");
}

#[tokio::test]
async fn closed_pipe_is_quiet_and_keeps_the_exit_status() {
    let fleet = Fleet::start(0).await;
    fleet.put("c", "k", "v").await;
    for (args, code) in [
        (&["get", "c", "k"][..], 0),
        (&["history", "c"], 0),
        (&["watch", "c"], 0),
        (&["completions", "bash"], 0),
        (&["--help"], 0),
        (&["put", "c", "k", "w", "--wait", "100", "--timeout", "0"], 3),
    ] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let child = fleet.command(args).stdout(writer).stderr(Stdio::piped()).spawn().unwrap();
        let output = child.wait_with_output().unwrap();
        assert_eq!(output.status.code(), Some(code), "{args:?}");
        assert_eq!(output.stderr.is_empty(), code == 0, "{}", String::from_utf8_lossy(&output.stderr));
    }
}

#[tokio::test]
async fn bash_completes_commands_and_flags() {
    let script = r#"source <("$0" completions bash)
        COMP_WORDS=(deltafan rollo); COMP_CWORD=1; _deltafan deltafan rollo deltafan; echo "${COMPREPLY[@]}"
        COMP_WORDS=(deltafan push --allow-m); COMP_CWORD=2; _deltafan deltafan --allow-m push; echo "${COMPREPLY[@]}""#;
    assert_eq!(
        Run::of(command("bash", &["-c", script, DELTAFAN])).await.ok().stdout,
        "rollout\n--allow-mass-delete\n"
    );
}
