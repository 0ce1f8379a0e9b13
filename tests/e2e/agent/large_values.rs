//! What large values, and having nothing to say, cost on the wire.

use std::fs;

use super::middlebox::{Middlebox, Mode};
use super::*;

const SENT_TO_EDGES: &str = "deltafan_relay_sent_bytes_total";
const TRANSPORTS: [&str; 3] = ["websocket", "sse", "pull"];

const ON_LINKS: &str = "deltafan_relay_link_received_bytes_total";
const BLOBS: &str = ".edge.deltafan/copy.blobs";

async fn total(fleet: &Fleet, metric: &str) -> f64 {
    let each = futures_util::future::join_all(fleet.relays.iter().map(|relay| relay.metric(metric)));
    each.await.into_iter().sum()
}

#[tokio::test]
async fn a_geoip_database_crosses_lines_that_break_and_an_edit_of_it_costs_a_few_kilobytes() {
    let mut database =
        fs::read("/usr/share/GeoIP/GeoIPv6.dat").expect("Debian's geoip-database is installed");
    let (mut fleet, mut paths, mut agents) = (Fleet::start(0).await, Vec::new(), Vec::new());
    for region in ["eu", "us"] {
        let path = paths
            .push_mut(UdpPath::new(Conditions::perfect(fleet.center.quic_address().parse().unwrap())).await);
        path.change(|path| path.bytes_left = 1_000_000);
        fleet.add_relay_via(&path.address, region, &[]).await;
    }
    for (number, name) in (0..).zip(TRANSPORTS) {
        fleet.relays[number % 2].ready().await;
        let line = Middlebox::before(&fleet.relays[number % 2], Mode::CutAfter(500_000)).await;
        agents.push((fleet.agent(&[], name, "conf", &["--relay", &line.url, "--transport", name]), line));
    }
    fleet.put_bytes("conf", "geo.dat", &database).await;
    for (relay, path) in fleet.relays.iter_mut().zip(&paths) {
        relay.logs("a download stopped").await;
        path.change(|path| path.bytes_left = usize::MAX);
    }
    fleet.status_becomes("conf", json!({"acked": 3})).await;
    let before = (total(&fleet, ON_LINKS).await, total(&fleet, SENT_TO_EDGES).await);

    database[1_000_000..1_000_030].fill(7);
    database.splice(3_000_000..3_000_000, *b"a new record");
    fleet.put_bytes("conf", "geo.dat", &database).await;
    fleet.status_becomes("conf", json!({"version": 2, "acked": 3})).await;
    for name in TRANSPORTS {
        assert!(fs::read(fleet.path(&format!("{name}/geo.dat"))).unwrap() == database, "{name}");
    }
    let (links, edges) =
        (total(&fleet, ON_LINKS).await - before.0, total(&fleet, SENT_TO_EDGES).await - before.1);
    // The links' figure includes their keep-alives, for as long as this has taken.
    assert!(links < 50_000.0 && edges < 3.0 * 1024.0, "{links} {edges}");
}

#[tokio::test]
async fn a_download_goes_on_where_it_was_after_the_agent_and_the_relay_restart() {
    let (mut fleet, value) = (Fleet::start(1).await, random_bytes(7 << 20, 1));
    let line = Middlebox::before(&fleet.relays[0], Mode::StallAfter(5 << 20)).await;
    let mut agent = fleet.agent(&[], "edge", "conf", &["--relay", &line.url]);
    fleet.put_bytes("conf", "large", &value).await;
    let stored_bytes = || read_tree(fleet.path(BLOBS)).values().map(Vec::len).sum::<usize>();
    eventually("two blocks are stored", async || stored_bytes() == 4 << 20).await;
    agent.kill();
    assert!(fleet.relays[0].terminate().await.success());

    line.switch_to(Mode::Open);
    fleet.relays[0].restart().await;
    agent.respawn();
    acked(&fleet, "conf", 1).await;
    assert!(fs::read(fleet.path("edge/large")).unwrap() == value);
    assert!(total(&fleet, SENT_TO_EDGES).await < 3.2e6);
}

#[tokio::test]
async fn a_download_that_stands_still_holds_up_no_other_channel_and_is_not_counted() {
    let fleet = Fleet::start(1).await;
    let line = Middlebox::before(&fleet.relays[0], Mode::StallAfter(100_000)).await;
    fleet.put_bytes("conf", "large", &random_bytes(3_000_000, 1)).await;
    let _agents = TRANSPORTS.map(|name| {
        let second = ["--channel", "purges", "--dir", &format!("{name}-purges")].map(str::to_owned);
        let flags = ["--relay", &line.url, "--transport", name, "--dir", name, "--silence-timeout", "5m"];
        fleet.agent(&[], name, "conf", &[&flags[..], &second.each_ref().map(String::as_str)].concat())
    });
    eventually("all are downloading", async || total(&fleet, SENT_TO_EDGES).await > 6e6).await;
    fleet.put("purges", "path", "/index.html").await;
    fleet.status_becomes("purges", json!({"acked": 3})).await;
    fleet.status_becomes("conf", json!({"acked": 0, "pending": 3})).await;
}

#[tokio::test]
async fn a_rollback_and_a_rename_fetch_nothing_on_either_hop() {
    let (fleet, _agent) = fleet_with_agent(&[]).await;
    let files = |seed| {
        (0..20).map(move |number| {
            (format!("files/{number}"), random_bytes(10_000 * (1 + number), seed + number as u64))
        })
    };
    for (version, seed) in [(2, 100), (3, 200)] {
        files(seed).for_each(|(name, bytes)| drop(fleet.file(&name, bytes)));
        fleet.cli(&["push", "conf", "files", "--allow-mass-delete"]).await.ok();
        acked(&fleet, "conf", version).await;
    }
    let before = (total(&fleet, ON_LINKS).await, total(&fleet, SENT_TO_EDGES).await);

    fleet.cli(&["rollback", "conf"]).await.ok();
    acked(&fleet, "conf", 4).await;
    files(100).for_each(|(name, bytes)| drop(fleet.file(&name, bytes)));
    fs::rename(fleet.path("files/19"), fleet.path("files/renamed")).unwrap();
    fleet.cli(&["push", "conf", "files"]).await.ok();
    acked(&fleet, "conf", 5).await;
    assert!(read_tree(fleet.path("edge")) == read_tree(fleet.path("files")));
    let (link, edge) =
        (total(&fleet, ON_LINKS).await - before.0, total(&fleet, SENT_TO_EDGES).await - before.1);
    assert!(link < 30_000.0 && edge < 2048.0, "{link} {edge}");
}

#[tokio::test]
async fn a_base_that_is_damaged_or_gone_brings_the_whole_value_and_never_a_wrong_one() {
    let ((fleet, _agent), mut value) = (fleet_with_agent(&[]).await, random_bytes(300_000, 1));
    acked(&fleet, "conf", fleet.put_bytes("conf", "large", &value).await).await;
    for damage in [Some(random_bytes(300_000, 2)), None] {
        for name in read_tree(fleet.path(BLOBS)).keys() {
            let path = fleet.dir().join(BLOBS).join(name);
            _ = damage.as_ref().map_or_else(|| fs::remove_file(&path), |bytes| fs::write(&path, bytes));
        }
        value[1000] = value[1000].wrapping_add(1);
        acked(&fleet, "conf", fleet.put_bytes("conf", "large", &value).await).await;
        assert!(fs::read(fleet.path("edge/large")).unwrap() == value);
    }
}

#[tokio::test]
async fn a_blob_that_is_damaged_under_a_running_agent_is_never_written_and_is_fetched_again() {
    let ((fleet, _agent), value) =
        (fleet_with_agent(&["--safety-pull-interval", "200ms"]).await, random_bytes(300_000, 1));
    acked(&fleet, "conf", fleet.put_bytes("conf", "large", &value).await).await;
    read_tree(fleet.path(BLOBS))
        .keys()
        .for_each(|name| drop(fleet.file(&format!("{BLOBS}/{name}"), random_bytes(300_000, 2))));
    fs::remove_file(fleet.path("edge/large")).unwrap();
    acked(&fleet, "conf", fleet.put("conf", "a", "2").await).await;
    assert!(fs::read(fleet.path("edge/large")).unwrap() == value);
}

#[tokio::test]
async fn many_small_values_are_fetched_beside_the_stream_and_resume_too() {
    let fleet = Fleet::start(1).await;
    (0..100).for_each(|number| drop(fleet.file(&format!("files/{number}"), random_bytes(20_000, number))));
    fleet.cli(&["push", "conf", "files"]).await.ok();
    let line = Middlebox::before(&fleet.relays[0], Mode::CutAfter(400_000)).await;
    let _agent = fleet.agent(&[], "edge", "conf", &["--relay", &line.url]);
    acked(&fleet, "conf", 1).await;
    assert!(read_tree(fleet.path("edge")) == read_tree(fleet.path("files")));
}

#[tokio::test]
async fn an_agent_that_was_away_for_many_versions_gets_one_small_patch_even_from_a_new_relay() {
    let (mut fleet, mut value) = (Fleet::start(1).await, random_bytes(500_000, 1));
    fleet.put_bytes("conf", "list", &value).await;
    let mut agent = fleet.agent(&[0], "edge", "conf", &[]);
    acked(&fleet, "conf", 1).await;
    agent.terminate().await;
    for edit in 1..=10 {
        value.insert(edit * 40_000, b'x');
        fleet.put_bytes("conf", "list", &value).await;
    }

    let relay = fleet.add_relay("us", &[]).await;
    let _agent = fleet.agent(&[relay], "edge", "conf", &[]);
    acked(&fleet, "conf", 11).await;
    assert!(fs::read(fleet.path("edge/list")).unwrap() == value);
    assert!(fleet.relays[relay].metric(SENT_TO_EDGES).await < 1024.0);
}

#[tokio::test]
async fn an_update_that_outlasts_the_silence_timeout_and_the_safety_pull_comes_once() {
    let fleet = Fleet::start(1).await;
    fleet.put("conf", "a", "1").await;
    let middlebox = Middlebox::before(&fleet.relays[0], Mode::Slow(40_000)).await;
    let flags = ["--relay", &middlebox.url, "--silence-timeout", "3s", "--safety-pull-interval", "500ms"];
    let agent = fleet.agent(&[], "edge", "conf", &flags);
    acked(&fleet, "conf", 1).await;

    // It is one block, and takes five seconds.
    acked(&fleet, "conf", fleet.put_bytes("conf", "large", &random_bytes(200_000, 1)).await).await;
    assert!(total(&fleet, SENT_TO_EDGES).await < 210_000.0);
    assert!(!agent.log().contains("retrying"), "{}", agent.log());
}

#[tokio::test]
async fn an_idle_websocket_is_never_pulled_beside_and_an_event_stream_is() {
    let fleet = Fleet::start(2).await;
    fleet.put("conf", "a", "1").await;
    let _agents = [(0, "websocket"), (1, "sse")].map(|(relay, name)| {
        let flags = ["--transport", name, "--safety-pull-interval", "100ms", "--silence-timeout", "30s"];
        fleet.agent(&[relay], name, "conf", &flags)
    });
    fleet.status_becomes("conf", json!({"acked": 2})).await;
    let pulls = async |relay: usize| fleet.relays[relay].metric("deltafan_relay_pulls_total").await;
    let at_least = async |more| {
        let wanted = pulls(1).await + more;
        eventually("the event stream is pulled beside", async || pulls(1).await >= wanted).await
    };
    at_least(3.0).await;
    let before = pulls(0).await;
    at_least(10.0).await;
    assert_eq!(pulls(0).await, before);
}
