//! Services that watch the directory, hold it, write into it, or are started by the agent.

use std::fs;
use std::os::unix::fs::MetadataExt;

use rustix::process::{Pid, Signal, kill_process};

use super::*;

fn spawn_in(fleet: &Fleet, dir: &str, program: &str, args: &[&str]) -> Process {
    let mut command = tool(program, args);
    command.current_dir(fleet.path(dir));
    Process::spawn(program, command)
}

#[tokio::test]
async fn dnsmasq_follows_its_hosts_directory_without_a_reload() {
    let fleet = Fleet::start(1).await;
    fleet.put("dns", "hosts/lan", "10.0.0.1 till.test\n").await;
    let _agent = fleet.agent(&[0], "edge", "dns", &[]);
    acked(&fleet, "dns", 1).await;
    let port = free_port().to_string();
    let flags = format!(
        "--no-daemon -C /dev/null -R -h -z -a 127.0.0.1 -p {port} --hostsdir={}",
        fleet.path("edge/hosts")
    );
    let _dnsmasq = spawn_in(&fleet, "", "dnsmasq", &flags.split(' ').collect::<Vec<_>>());
    let resolves = async |name: &str, address: &str| {
        let dig = || tool("dig", &["+short", "+time=1", "+tries=1", "@127.0.0.1", "-p", &port, name]);
        eventually(&format!("{name} is {address:?}"), async || Run::of(dig()).await.stdout.trim() == address)
            .await;
    };
    resolves("till.test", "10.0.0.1").await;
    fleet.put("dns", "hosts/lan", "10.0.0.2 till.test\n").await;
    resolves("till.test", "10.0.0.2").await;
    let changes = json!([{"key": "hosts/shop", "value": "10.0.0.3 scale.test\n"}]);
    fleet.publish("dns", json!({"changes": changes, "replace": true, "allow_mass_delete": true})).await;
    resolves("scale.test", "10.0.0.3").await;
    resolves("till.test", "").await;
}

#[tokio::test]
async fn node_sees_each_version_in_the_directory_that_it_runs_in_and_watches() {
    let (fleet, _agent) = fleet_with_agent(&[]).await;
    let script = "const show = () => console.log(fs.readFileSync('a', 'utf8')); fs.watch('.', show); show()";
    let mut node = spawn_in(&fleet, "edge", "node", &["-e", script]);
    node.prints("good").await;
    for version in 2..=12 {
        fleet.put("conf", "a", &format!("value {version}.")).await;
        node.prints(&format!("value {version}.")).await;
    }
}

#[tokio::test]
async fn mount_point_is_kept_with_its_acl_and_seen_through_a_bind_mount() {
    as_root_of_own_mounts(async {
        let fleet = Fleet::start(1).await;
        let set_up = "mkdir volume edge service && setfacl -m u:4321:rx -m d:u:4321:rx volume &&
            mount --bind volume edge && mount --bind volume service";
        shell(&fleet, set_up).await.ok();
        let mut agent = fleet.agent(&[0], "edge", "conf", &["--check", "true"]);
        for (version, value) in [(1, "first"), (2, "second")] {
            fleet.put("conf", "d/a", value).await;
            acked(&fleet, "conf", version).await;
            assert_eq!(files(&fleet, "service/d"), json!({"a": value}));
            agent.respawn();
        }
        for path in ["service", "service/d", "service/d/a"] {
            shell(&fleet, &format!("getfacl -n {path}")).await.says("\nuser:4321:r-x");
        }
        let status = || fleet.command(&["agent", "status", "--dir", "edge"]);
        eventually("the agent is current", async || Run::of(status()).await.code == Some(0)).await;
        assert_eq!(fleet.cli(&["audit", "conf", "--json"]).await.json()["matched"], 1);
        agent.kill();
        shell(&fleet, "umount edge service").await.ok();
    })
    .await;
}

#[tokio::test]
async fn what_another_user_leaves_stops_no_version_unless_it_is_in_the_way() {
    as_root_of_own_mounts(async {
        let fleet = Fleet::start(1).await;
        fleet.put("conf", "lib/a", "1").await;
        let powerless = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"];
        let _agent = Process::spawn("edge", under(&powerless, &fleet.agent_command(&[0], "edge", "conf", &[])));
        acked(&fleet, "conf", 1).await;
        let leave = "for it in edge/__pycache__ edge/lib/__pycache__; do mkdir $it && touch $it/x.pyc && chown -R 4321 $it; done";
        shell(&fleet, leave).await.ok();
        for version in 2..=12 {
            acked(&fleet, "conf", fleet.put("conf", "b", &version.to_string()).await).await;
        }
        fleet.cli(&["delete", "conf", "lib/a", "--wait", "100"]).await.ok();
        let left = json!({"b": "12", "__pycache__/x.pyc": "", "lib/__pycache__/x.pyc": ""});
        assert_eq!(files(&fleet, "edge"), left);

        let changes = json!([{"key": "A", "value": ""}, {"key": "__pycache__/y", "value": ""}]);
        let reason = rejected(&fleet, "conf", fleet.publish("conf", json!({"changes": changes})).await).await;
        assert!(reason.contains("\"__pycache__/") && reason.contains("Permission denied"), "{reason}");
        fleet.cli(&["rollback", "conf", "--wait", "100"]).await.ok();
        assert_eq!(files(&fleet, "edge"), left);
    })
    .await;
}

#[tokio::test]
async fn daemon_that_a_reload_starts_goes_on_writing_after_the_agent_is_gone() {
    let daemon =
        "(while test ! -e go; do sleep 0.02; done; set -e; seq 100000; seq 100000 >&2; touch alive) &";
    let (fleet, mut agent) =
        fleet_with_agent(&["--reload", &format!("timeout 60 sh -c '{daemon} wait' &")]).await;
    assert!(agent.terminate().await.success());
    fleet.file("go", "");
    eventually("the daemon has written", async || fs::exists(fleet.path("alive")).unwrap()).await;
}

#[tokio::test]
async fn as_the_first_process_it_reaps_orphans_and_passes_signals_and_its_status_on() {
    as_root_of_own_mounts(async {
        let fleet = Fleet::start(1).await;
        let agent = fleet.agent_command(&[0], "edge", "conf", &["--reload", "(sleep 0.01; echo >> ended) &"]);
        let mut container = Process::spawn("edge", under(&["unshare", "--pid", "--kill-child"], &agent));
        for version in 1..=3 {
            acked(&fleet, "conf", fleet.put("conf", "a", &version.to_string()).await).await;
        }
        let children = |pid: &str| fs::read_to_string(format!("/proc/{pid}/task/{pid}/children")).unwrap();
        let first = children(&container.pid().to_string()).trim().to_owned();
        let has_only_the_agent =
            async || lines(&fleet, "ended").len() == 3 && children(&first).split_whitespace().count() == 1;
        eventually("the orphans are reaped", has_only_the_agent).await;
        kill_process(Pid::from_raw(first.parse().unwrap()).unwrap(), Signal::TERM).unwrap();
        assert!(container.exit().await.success());
    })
    .await;
}

#[tokio::test]
async fn executable_files_arrive_executable_and_modes_apply_to_the_rest() {
    let fleet = Fleet::start(1).await;
    write_tree(
        fleet.path("source"),
        &[("bin/run", "#!/bin/sh\necho ran"), ("tls/site.key", "secret"), ("plain", "")],
    );
    let push = async |mode: &str| {
        shell(&fleet, &format!("chmod {mode} source/bin/run")).await.ok();
        fleet.cli(&["push", "conf", "source", "--wait", "100", "--allow-mass-delete"]).await.ok();
        ["bin/run", "tls/site.key", "plain"]
            .map(|name| fs::metadata(fleet.path(&format!("edge/{name}"))).unwrap().mode() & 0o777)
    };
    let _agent = fleet.agent(&[0], "edge", "conf", &["--mode", "*.key=0600"]);
    assert_eq!(push("755").await, [0o750, 0o600, 0o640]);
    shell(&fleet, "edge/bin/run").await.says("ran");
    assert_eq!(files(&fleet, "edge"), files(&fleet, "source"));
    assert_eq!(fleet.cli(&["audit", "conf", "--json"]).await.json()["matched"], 1);
    assert_eq!(push("644").await, [0o640, 0o600, 0o640]);
}

#[tokio::test]
async fn files_that_were_replaced_take_no_disk() {
    let (fleet, _agent) = fleet_with_agent(&[]).await;
    for version in 2..12 {
        acked(&fleet, "conf", fleet.put_bytes("conf", "large", &random_bytes(1 << 18, version)).await).await;
    }
    let kept = || read_tree(fleet.path(".edge.deltafan")).values().map(Vec::len).sum::<usize>();
    // The local copy has the newest version and the one before, and may hold a third until the next update.
    eventually("the state is small", async || kept() < 4 << 18).await;
}
