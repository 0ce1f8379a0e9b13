//! A device that boots without the time.

use super::*;

/// The agent's wall clock shows what the file `clock` says. Its other clock, and the times of files, are left alone.
fn agent_with_clock(fleet: &Fleet, clock: &str, flags: &[&str]) -> Process {
    with_clock(fleet, clock, fleet.agent_command(&[0], "edge", "conf", flags))
}

pub(super) fn with_clock(fleet: &Fleet, clock: &str, mut agent: std::process::Command) -> Process {
    let library = std::fs::read_dir("/usr/lib")
        .unwrap()
        .flatten()
        .map(|it| it.path().join("faketime/libfaketimeMT.so.1"));
    agent.env("LD_PRELOAD", library.into_iter().find(|it| it.exists()).expect("faketime is installed"));
    agent.env("FAKETIME_TIMESTAMP_FILE", fleet.file("clock", clock));
    agent.envs(["FAKETIME_NO_CACHE", "FAKETIME_DONT_FAKE_MONOTONIC", "NO_FAKE_STAT"].map(|name| (name, "1")));
    Process::spawn("edge", agent)
}

#[tokio::test]
async fn in_1970_it_connects_over_tls_and_renews_a_token_of_unknown_age() {
    let fleet = Fleet::builder().tls().start(1).await;
    fleet.put("conf", "a", "1").await;
    let mut agent = agent_with_clock(&fleet, "@1970-01-02 00:00:00", &[]);
    assert!(agent.logs("renewed the token").await.contains("1970-01-0"));
    acked(&fleet, "conf", 1).await;
    assert_eq!(agent.log().matches("renewed the token").count(), 1);
}

#[tokio::test]
async fn in_1970_it_takes_a_certificate_newer_than_its_token_but_none_that_had_expired() {
    for (years, is_taken) in [(2100..2101, true), (1970..2001, false)] {
        let mut fleet = Fleet::builder().tls().start(1).await;
        fleet.put("conf", "a", "1").await;
        Certificate::issue_for(&fleet.dir().join("tls"), years);
        fleet.relays[0].restart().await;
        let mut agent = agent_with_clock(&fleet, "@1970-01-02 00:00:00", &[]);
        agent.logs(if is_taken { "applied version=1" } else { "certificate expired" }).await;
    }
}

#[tokio::test]
async fn when_the_time_comes_later_it_finds_its_token_old_and_renews_it() {
    let fleet = Fleet::start(1).await;
    fleet.put("conf", "a", "1").await;
    let mut agent = agent_with_clock(&fleet, "+0", &["--safety-pull-interval", "50ms"]);
    acked(&fleet, "conf", 1).await;
    assert!(!agent.log().contains("renewed"));
    std::fs::rename(fleet.file("later", "+40d"), fleet.path("clock")).unwrap();
    agent.logs("renewed the token").await;
}
