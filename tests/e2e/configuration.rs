//! The servers read their settings as docs/operations/configuration.md says.

use crate::fleet::*;

/// The page's section with this heading.
fn section(heading: &str) -> String {
    let page = project_text("docs/operations/configuration.md");
    page.split("\n## ").find(|section| section.starts_with(heading)).unwrap().to_owned()
}

/// Loads the TOML file that the section with this heading shows.
fn load_example<Config: clap::Parser>(heading: &str) -> Config {
    let section = section(heading);
    let example = section.split("```").find_map(|block| block.strip_prefix("toml")).unwrap();
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("example.toml");
    std::fs::write(&path, example).unwrap();
    deltafan_server::settings::load_from(["server", "--config", path.to_str().unwrap()], |_| None).unwrap()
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
