//! The examples that use the agent, run as their READMEs say.

use std::path::Path;

use super::*;

/// Gives the lines that the example prints, and checks that its README shows them.
async fn run_example(name: &str) -> String {
    let example = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../examples").join(name);
    let binaries = Path::new(DELTAFAN).parent().unwrap();
    let mut script = command(example.join("run.sh").to_str().unwrap(), &[]);
    script.env("PATH", format!("{}:{}", binaries.display(), std::env::var("PATH").unwrap()));
    let run = Run::of(script).await.ok();
    let readme = std::fs::read_to_string(example.join("README.md")).unwrap();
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
async fn device_fleet_runs_a_command_that_was_sent_while_the_device_was_away() {
    let output = run_example("device-fleet").await;
    assert!(output.contains("pump-2 answers: firmware 2.0, speed 55"), "{output}");
    assert!(!output.contains("valve"), "an expired command ran: {output}");
}
