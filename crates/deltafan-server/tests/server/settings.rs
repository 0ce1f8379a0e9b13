use std::time::Duration;

use deltafan_server::settings::{load_from, parse_duration, parse_size};
use deltafan_server::{LogLevel, ServerFlags};

#[derive(Debug, clap::Parser)]
struct Config {
    /// Where it stands
    #[arg(long)]
    region: String,
    #[arg(long)]
    center: Vec<String>,
    #[arg(long, default_value = "1KiB", value_parser = parse_size)]
    max_key: usize,
    #[command(flatten)]
    server: ServerFlags,
}

fn load(flags: &[&str], environment: &[(&str, &str)], file: &str) -> Result<Config, String> {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("relay.toml");
    std::fs::write(&path, file).unwrap();
    let arguments = ["relay", "--config", path.to_str().unwrap()].into_iter().chain(flags.iter().copied());
    let variable =
        |name: &str| environment.iter().find(|(own, _)| *own == name).map(|(_, value)| value.into());
    load_from(arguments, variable).map_err(|error| error.to_string())
}

#[test]
fn flag_beats_environment_beats_file() {
    let file = "region = 'file'\ncenter = ['a:1', 'b:1']\ndrain = '3s'\nlog-json = true";
    let environment =
        [("DELTAFAN_REGION", "env"), ("DELTAFAN_CENTER", "c:1, d:1"), ("DELTAFAN_LOG_JSON", "0")];

    let config = load(&[], &[("DELTAFAN_REGION", "")], file).unwrap();
    assert_eq!(config.region, "file");
    assert_eq!(config.center, ["a:1", "b:1"]);
    assert!(config.server.log_json);

    let config = load(&[], &environment, file).unwrap();
    assert_eq!(config.region, "env");
    assert_eq!(config.center, ["c:1", "d:1"]);
    assert!(!config.server.log_json);

    let config = load(&["--region", "flag", "--center", "e:1"], &environment, file).unwrap();
    assert_eq!(config.region, "flag");
    assert_eq!(config.center, ["e:1"]);
    assert_eq!(config.server.drain, Duration::from_secs(3));
}

#[test]
fn file_works_as_people_save_it() {
    let file = "\u{feff}\r\n# eu\r\nRegion = \"-eu\"\r\n\r\nmax_key = 2048\r\ncenter = 'a:1'\r\nlog = 'WARN'";
    let config = load(&[], &[], file).unwrap();
    assert_eq!(config.region, "-eu");
    assert_eq!(config.max_key, 2048);
    assert_eq!(config.server.log, LogLevel::Warn);
    assert_eq!(config.center, ["a:1"]);
}

#[test]
fn flags_that_need_each_other_may_come_from_different_sources() {
    let config = load(&["--tls-cert", "c.pem"], &[("DELTAFAN_TLS_KEY", "k.pem")], "region = 'eu'").unwrap();
    assert!(config.server.tls_cert.is_some() && config.server.tls_key.is_some());
    assert!(load(&[], &[], "region = 'eu'\ntls-cert = 'c.pem'").unwrap_err().contains("--tls-key"));
}

#[test]
fn mistake_is_named_with_its_source() {
    for (file, expected) in [
        ("regoin = 'eu'", "unknown setting \"regoin\" in"),
        ("[relay]\nregion = 'eu'", "unknown setting \"relay\" in"),
        ("region = ['a', 'b']", "takes one value"),
        ("drain = 30", "relay.toml: invalid value '30'"),
        ("log-json = 'maybe'", "must be true or false"),
        ("log-json = true\nlog_json = false", "set twice"),
        ("\nregion = eu", "at line 2"),
        ("", "--region"),
    ] {
        let error = load(&[], &[], file).unwrap_err();
        assert!(error.contains(expected), "{file:?} gave {error}");
    }
    let error = load(&[], &[("DELTAFAN_MAX_KEY", "big")], "region = 'eu'").unwrap_err();
    assert!(error.contains("DELTAFAN_MAX_KEY: invalid value 'big'"), "{error}");
}

#[test]
fn help_names_each_variable() {
    let help = load(&["--help"], &[], "").unwrap_err();
    assert!(help.contains("DELTAFAN_REGION") && help.contains("DELTAFAN_CONFIG"), "{help}");
}

#[test]
fn units_are_required_and_bounded() {
    assert_eq!(parse_duration("30d"), Ok(Duration::from_secs(30 * 86_400)));
    assert!(parse_duration("30").is_err() && parse_duration("9999999999y").is_err());
    assert_eq!(parse_size("64MiB"), Ok(64 << 20));
    assert!(parse_size("-1").is_err());
}
