use crate::fleet::{AGENT, CENTER, DELTAFAN, Fleet, RELAY, Run, command};

const PASSWORD: &str = "hunter2";

#[tokio::test]
async fn no_help_shows_what_the_environment_holds() {
    let commands = ["", "put", "agent", "outbox", "restore", "history erase"].map(|it| (DELTAFAN, it));
    for (program, words) in commands.into_iter().chain([AGENT, CENTER, RELAY].map(|it| (it, ""))) {
        let mut help = command(program, &words.split_whitespace().chain(["--help"]).collect::<Vec<_>>());
        for name in ["URL", "RELAY", "STORE", "DSN", "WEBHOOK", "CENTER", "TOKEN", "TOKEN_FILE"] {
            help.env(format!("DELTAFAN_{name}"), format!("http://me:{PASSWORD}@127.0.0.1"));
        }
        let help = Run::of(help).await.ok().says("DELTAFAN_");
        assert!(!help.stdout.contains(PASSWORD), "{help}");
    }
}

#[tokio::test]
async fn no_error_repeats_a_credential() {
    let fleet = Fleet::start(0).await;
    let (token, here) = (&fleet.edge_token, fleet.center.url().replace("http://", ""));
    let agent = "--edge e --channel c --dir e";
    let relay = "--data r --region r --listen 127.0.0.1:0";
    let center = "--data c --http 127.0.0.1:0 --quic 127.0.0.1:0";
    let mut cases = vec![
        (DELTAFAN, format!("channels --token-file {token}")),
        (DELTAFAN, format!("relays {token}")),
        (DELTAFAN, format!("relays postgres://me:{PASSWORD}@{here}/db")),
        (AGENT, format!("{agent} --relay http://{here} --token-file {token}")),
        (RELAY, format!("{relay} --center {here} --token-file {token}")),
        (RELAY, format!("{relay} --token-file relay.token --center https://me:{PASSWORD}@{here}")),
        (CENTER, format!("{center} --store postgres://me:{PASSWORD}@{here}/db?sslmode=wrong")),
        (CENTER, format!("{center} --advertise http://me:{PASSWORD}@{here}")),
        (CENTER, format!("{center} --webhook {here}/hooks/{PASSWORD}")),
    ];
    for url in [
        format!("http://me:{PASSWORD}@{here}"),
        format!("http://{PASSWORD}@{here}"),
        format!("me:{PASSWORD}@{here}"),
        format!("http://me:{PASSWORD},x@{here}"),
        format!("http://{here}/?token={PASSWORD}"),
    ] {
        cases.push((DELTAFAN, format!("channels --token-file edge.token --url {url}")));
        cases.push((AGENT, format!("{agent} --token-file edge.token --relay {url}")));
    }
    for (program, words) in cases {
        let mut wrong = command(program, &words.split(' ').collect::<Vec<_>>());
        wrong.current_dir(fleet.dir());
        let run = Run::of(wrong).await.says("error");
        let output = format!("{}{}", run.stdout, run.stderr);
        assert!(run.code != Some(0) && !output.contains(PASSWORD) && !output.contains(token), "{run}");
    }
}
