//! docs/operations/configuration.md against the servers' own flags.

use std::collections::BTreeSet;

use crate::fleet::*;

/// The page's section with this heading.
fn section(heading: &str) -> String {
    let page = project_text("docs/operations/configuration.md");
    page.split("\n## ").find(|section| section.starts_with(heading)).unwrap().to_owned()
}

async fn assert_listed(program: &str, heading: &str) {
    let help = Run::of(command(program, &["--help"])).await.ok().stdout;
    // A flag's own line starts with six spaces; examples and wrapped text have other indents.
    let flags = help.lines().filter_map(|line| line.strip_prefix("      --")?.split(' ').next());
    let tables = section("Both servers") + &section(heading);
    let rows = tables.lines().filter_map(|line| line.strip_prefix("| `--")?.split([' ', '`']).next());
    assert_eq!(rows.collect::<BTreeSet<_>>(), flags.collect());
}

fn load_example<Config: clap::Parser>(heading: &str) -> Config {
    let (dir, section) = (tempfile::tempdir().unwrap(), section(heading));
    let path = dir.path().join("example.toml");
    std::fs::write(&path, section.split("```").find_map(|block| block.strip_prefix("toml")).unwrap())
        .unwrap();
    deltafan_server::settings::load_from(["server", "--config", path.to_str().unwrap()], |_| None).unwrap()
}

#[tokio::test]
async fn the_page_lists_exactly_the_flags_of_each_server() {
    assert_listed(CENTER, "The center").await;
    assert_listed(RELAY, "The relay").await;
}

#[test]
fn the_example_files_load() {
    assert_eq!(load_example::<deltafan_center::Config>("The center").history_size, 1 << 30);
    assert_eq!(load_example::<deltafan_relay::Config>("The relay").center.len(), 2);
}

#[test]
fn a_relay_takes_relays_by_its_own_variable_and_not_by_the_centers() {
    let quic_with = |variable: &str| {
        let flags = "relay --data d --center c:1 --token-file t --region r".split(' ');
        let environment = |name: &str| (name == variable).then(|| "127.0.0.1:7401".into());
        deltafan_server::settings::load_from::<deltafan_relay::Config>(flags, environment).unwrap().quic
    };
    assert!(quic_with("DELTAFAN_QUIC").is_none() && quic_with("DELTAFAN_RELAY_QUIC").is_some());
}
