//! The examples that use the agent, run as their READMEs say.

use std::path::{Path, PathBuf};

use super::*;

fn example(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../examples").join(name)
}

async fn run_script(script: &Path, arguments: &[&str]) -> Run {
    let binaries = Path::new(DELTAFAN).parent().unwrap();
    let mut script = command(script.to_str().unwrap(), arguments);
    script.env("PATH", format!("{}:{}", binaries.display(), std::env::var("PATH").unwrap()));
    Run::of(script).await.ok()
}

/// Gives the lines that the example prints, and checks that its README shows them.
async fn run_example(name: &str) -> String {
    let run = run_script(&example(name).join("run.sh"), &[]).await;
    let readme = std::fs::read_to_string(example(name).join("README.md")).unwrap();
    assert!(readme.contains(&format!("```text\n{}```", run.stdout)), "the README differs from {run}");
    run.stdout
}

#[tokio::test]
async fn cdn_purge_drops_one_page_and_flushes_all_after_missed_messages() {
    let output = run_example("cdn-purge").await;
    let pages: Vec<_> = output.lines().filter_map(|line| line.strip_prefix("  ")).collect();
    let expected = [
        "/a old MISS",
        "/b old MISS",
        "/a old HIT",
        "/b old HIT",
        "/a new MISS",
        "/b old HIT",
        "/a new MISS",
        "/b new MISS",
    ];
    assert_eq!(pages, expected);
}

#[tokio::test]
async fn cdn_purge_drops_every_page_of_a_stream_of_purges_and_no_other() {
    let run = run_script(&example("cdn-purge/load.sh"), &["150", "2"]).await;
    assert!(run.stdout.ends_with("  /page/[1-300]: 300 MISS\n  /page/kept: 1 HIT\n"), "{run}");
}

#[tokio::test]
async fn device_fleet_reboots_one_site_once_and_shows_each_result() {
    let output = run_example("device-fleet").await;
    let lines: Vec<_> =
        output.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
    for expected in [
        "pump-1: booted, rebooting, booted",
        "pump-2: booted, rebooting, booted",
        "pump-1 unknown -",
        "pump-2 ran boot 2, firmware 2.0, speed 55",
        // The other site stayed up.
        "pump-3 ran boot 1, firmware 2.0, speed 70",
        // Of the two commands that were sent while it was away, one had expired.
        "pump-3 expired -",
        "pump-3 ran boot 2, firmware 2.0, speed 70",
    ] {
        assert!(lines.iter().any(|line| line == expected), "no {expected:?} in {output}");
    }
    assert!(!output.contains("valve"), "an expired command ran: {output}");
}
