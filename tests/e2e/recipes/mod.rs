//! The blocks of `docs/guides/recipes.md`, run as the page has them.

mod nginx;
mod pod;
mod team;
mod unit;

use std::path::Path;
use std::process::Command;

use serde_json::json;

use crate::fleet::*;

/// The code blocks under one heading, aimed at the fleet's relay.
fn blocks<const COUNT: usize>(fleet: &Fleet, heading: &str) -> [String; COUNT] {
    let page =
        project_text("docs/guides/recipes.md").replace("https://relay-1.example.com", &fleet.relays[0].url());
    let section = page.split("\n## ").find(|section| section.starts_with(heading)).unwrap();
    let blocks = section.split("```").skip(1).step_by(2).map(|block| block.split_once('\n').unwrap().1);
    blocks.map(str::to_owned).collect::<Vec<_>>().try_into().expect("the test runs every block")
}

/// A shell in the fleet's directory, with the programs on its `PATH` and the admin's settings.
fn shell(fleet: &Fleet, script: &str) -> Command {
    let binaries = Path::new(DELTAFAN).parent().unwrap().display();
    let mut shell = command("sh", &["-ec", script]);
    shell.env("PATH", format!("{binaries}:{}:/usr/sbin", std::env::var("PATH").unwrap()));
    shell.env("DELTAFAN_URL", fleet.center.url()).env("DELTAFAN_TOKEN", &fleet.admin_token);
    shell.current_dir(fleet.dir());
    shell
}

async fn run(fleet: &Fleet, script: &str) -> Run {
    Run::of(shell(fleet, script)).await.ok()
}

fn start(fleet: &Fleet, line: &str) -> Process {
    Process::spawn("agent", shell(fleet, &format!("exec {line}")))
}

/// Gives a test with mounts of its own an empty `/run` and `/var/lib`, and the agent where every user can run it.
async fn mount_a_new_machine(fleet: &Fleet) {
    let script = format!(
        "for place in /run /var/lib; do mount -t tmpfs -o mode=755 none $place; done
        mkdir -m 755 /run/bin; touch /run/bin/deltafan-agent; mount --bind '{AGENT}' /run/bin/deltafan-agent"
    );
    run(fleet, &script).await;
}

#[tokio::test]
async fn metered_device_follows_at_once_or_from_a_timer_and_an_edit_costs_little() {
    let fleet = Fleet::start(1).await;
    let [token, connected, timer] =
        blocks(&fleet, "Metered links").map(|block| block.replace("/var/lib/", ""));
    run(&fleet, &token).await;
    let mut table = random_bytes(300_000, 1);
    fleet.put_bytes("pumps", "table", &table).await;
    let mut agent = start(&fleet, &connected);
    fleet.status_becomes("pumps", json!({"acked": 1})).await;
    fleet.api().get_until("/v1/edges/pump-7", json!({"presence": "intermittent"})).await;
    assert!(agent.terminate().await.success());

    table[1000] ^= 1;
    fleet.put_bytes("pumps", "table", &table).await;
    fleet
        .relay_api(0)
        .get_until("/v1/channels/pumps/updates?since=1&packs=false", json!({"version": 2}))
        .await;
    let once = run(&fleet, &timer).await;
    assert!(read_tree(fleet.path("pump"))["table"] == table);
    let bytes = once.stderr.split_once("version=2 keys=1 bytes=").unwrap().1.lines().next().unwrap();
    assert!(bytes.parse::<usize>().unwrap() < 3000, "{once}");
    fleet.status_becomes("pumps", json!({"version": 2, "acked": 1})).await;
}

#[tokio::test]
async fn replaced_server_enrols_under_the_old_id_and_the_old_machine_is_shut_out() {
    let fleet = Fleet::start(1).await;
    let [token, forget, boot, admit] = blocks(&fleet, "Replacing a server");
    let on = |machine: &str, block: &str| block.replace("/var/lib", machine);
    run(&fleet, &token).await;
    fleet.put("site", "page", "one").await;
    let mut old = start(&fleet, &on("old", &boot));
    fleet.status_becomes("site", json!({"acked": 1})).await;
    old.kill();
    fleet.api().get_until("/v1/edges/web-1", json!({"online": false})).await;
    fleet.put("site", "page", "two").await;

    run(&fleet, &forget).await;
    let _new = start(&fleet, &on("new", &boot));
    run(&fleet, &on("new", &admit)).await.says("version 2 is applied");
    assert_eq!(read_tree(fleet.path("new/site"))["page"], b"two");
    old.respawn();
    old.logs("(token_revoked)").await;
}
