//! `push`: what it takes from a directory, what it refuses, and what it sends.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;

use serde_json::json;

use super::lost_answers::{Fate, Proxy};
use crate::fleet::{Fleet, eventually, write_tree};

async fn keys(fleet: &Fleet) -> Vec<String> {
    let listing = fleet.cli(&["get", "c", "--json"]).await.ok().json();
    listing["keys"].as_array().unwrap().iter().map(|row| row["key"].as_str().unwrap().to_owned()).collect()
}

#[tokio::test]
async fn dot_names_and_ignored_names_are_left_out_and_listed() {
    let fleet = Fleet::start(0).await;
    write_tree(
        fleet.path("src"),
        &[
            ("a.conf", "a"),
            ("sub/b.conf", "b"),
            ("sub/b.bak", "old"),
            ("sub/keep.bak", "kept"),
            ("sub/.deltafanignore", "!keep.bak\n"),
            ("build/out", "x"),
            (".git/HEAD", "ref"),
            (".deltafanignore", "\u{feff}*.bak\r\n\r\n# outputs\r\nbuild/ \r\n"),
        ],
    );
    fleet
        .cli(&["push", "c", "src"])
        .await
        .ok()
        .says("left out .git ")
        .says("sub/b.bak")
        .says("left out build ");
    assert_eq!(keys(&fleet).await, ["a.conf", "sub/b.conf", "sub/keep.bak"]);

    fleet.cli(&["push", "c", "./src/", "--hidden"]).await.ok();
    let keys = keys(&fleet).await;
    assert!(keys.contains(&".deltafanignore".into()) && !keys.contains(&"sub/b.bak".into()), "{keys:?}");
}

#[tokio::test]
async fn unreadable_ignore_file_stops_the_push() {
    let fleet = Fleet::start(0).await;
    let utf16: Vec<u8> = "\u{feff}secret\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
    write_tree(fleet.path("src"), &[("secret", &b"x"[..]), (".deltafanignore", &utf16)]);
    fleet.cli(&["push", "c", "src"]).await.exits(1).says(".deltafanignore").says("UTF-8");
    fleet.api().get("/v1/channels/c").await.expect(404);
}

#[tokio::test]
async fn links_are_followed_inside_the_directory_and_refused_outside() {
    let fleet = Fleet::start(0).await;
    write_tree(fleet.dir(), &[("src/real/a", "inside"), ("private", "outside")]);
    let link = |target: &str, name: &str| symlink(target, fleet.dir().join("src").join(name)).unwrap();
    link("real/a", "file");
    link("real", "dir");
    fleet.cli(&["push", "c", "src"]).await.ok();
    assert_eq!(keys(&fleet).await, ["dir/a", "file", "real/a"]);

    link("../private", "out");
    fleet.cli(&["push", "c", "src"]).await.exits(1).says("\"out\"").says("--follow-links");
    fleet.cli(&["push", "c", "src", "--follow-links"]).await.ok();
    assert_eq!(fleet.cli(&["get", "c", "out"]).await.ok().stdout, "outside");

    for (target, cause) in [(".", "loop"), ("missing", "leads nowhere")] {
        link(target, "odd");
        fleet.cli(&["push", "c", "src", "--follow-links"]).await.exits(1).says(cause);
        fs::remove_file(fleet.path("src/odd")).unwrap();
    }
}

#[tokio::test]
async fn entry_that_cannot_be_a_key_is_refused_by_name() {
    let fleet = Fleet::start(0).await;
    fleet.file("src/fine", "x");
    for (name, cause) in [(&b"caf\xe9"[..], "not UTF-8"), (b"two\nlines", "control character")] {
        let path = fleet.dir().join("src").join(OsStr::from_bytes(name));
        fs::write(&path, "x").unwrap();
        fleet.cli(&["push", "c", "src"]).await.exits(1).says(cause);
        fs::remove_file(path).unwrap();
    }
    let _socket = std::os::unix::net::UnixListener::bind(fleet.path("src/socket")).unwrap();
    fleet.cli(&["push", "c", "src"]).await.exits(1).says("neither a file nor a directory");
    fleet.api().get("/v1/channels/c").await.expect(404);
}

#[tokio::test]
async fn directory_emptied_by_accident_is_refused_naming_the_flag() {
    let fleet = Fleet::start(0).await;
    write_tree(fleet.path("full"), &[("a", "1"), ("b", "2"), ("c", "3")]);
    write_tree(fleet.dir(), &[("checkout/.git/HEAD", "ref"), ("mostly-gone/a", "1")]);
    fs::create_dir(fleet.path("empty")).unwrap();
    fleet.cli(&["push", "c", "full"]).await.ok();

    for dir in ["empty", "checkout", "mostly-gone"] {
        fleet.cli(&["push", "c", dir]).await.exits(1).says("--allow-mass-delete");
    }
    fleet.cli(&["push", "c", "unmounted"]).await.exits(1).says("unmounted");
    assert_eq!(keys(&fleet).await, ["a", "b", "c"]);

    fleet.cli(&["push", "c", "empty", "--allow-mass-delete"]).await.ok().says("version 2");
    assert!(keys(&fleet).await.is_empty());
}

#[tokio::test]
async fn second_push_sends_only_what_differs() {
    let fleet = Fleet::start(0).await;
    write_tree(fleet.path("src"), &[("same", "1"), ("also-same", "1"), ("edited", "1"), ("removed", "1")]);
    fleet.cli(&["push", "c", "src"]).await.ok();
    fleet.cli(&["push", "c", "src"]).await.ok().says("nothing changed");
    fleet.file("src/edited", "2");
    fs::remove_file(fleet.path("src/removed")).unwrap();

    let proxy = Proxy::start(&fleet, async |_| Fate::Pass).await;
    fleet.cli(&["push", "c", "src", "--url", &proxy.url]).await.ok();
    let sent = json!([{"key": "edited", "value": "2"}, {"key": "removed", "deleted": true}]);
    assert_eq!(proxy.writes().iter().map(|body| &body["changes"]).collect::<Vec<_>>(), [&sent]);
}

#[tokio::test]
async fn push_that_races_other_publishers_still_ends_equal_to_the_directory() {
    let fleet = Fleet::start(0).await;
    write_tree(fleet.path("src"), &[("a", "1"), ("b", "1"), ("c", "1")]);
    fleet.cli(&["push", "c", "src"]).await.ok();

    // Once, and then before every attempt, someone else gets in between the listing and the publish.
    for races in [1, usize::MAX] {
        fleet.file("src/b", races.to_string());
        let api = fleet.api();
        let proxy = Proxy::start(&fleet, move |write| {
            let api = api.clone();
            async move {
                if write < races {
                    let changes =
                        ["a", "stray"].map(|key| json!({"key": key, "value": format!("theirs {write}")}));
                    api.post("/v1/channels/c/versions", &json!({"changes": changes})).await.expect(201);
                }
                Fate::Pass
            }
        })
        .await;
        fleet.cli(&["push", "c", "src", "--url", &proxy.url]).await.ok();
        assert_eq!(keys(&fleet).await, ["a", "b", "c"]);
        assert_eq!(fleet.cli(&["get", "c", "a"]).await.ok().stdout, "1");
    }
    fleet.cli(&["push", "c", "src", "--if-version", "1"]).await.exits(1);
}

#[tokio::test]
async fn dry_run_shows_the_difference_and_who_would_get_it() {
    let fleet = Fleet::start(1).await;
    write_tree(fleet.path("src"), &[("rules", "allow\n")]);
    fleet.cli(&["push", "c", "src", "--dry-run"]).await.ok().says("1 added");
    fleet.cli(&["push", "c", "src"]).await.ok();
    let mut canary = fleet.relay_api(0).websocket("edge=first&labels=env=canary").await;
    canary.subscribe("c", 0).await;
    let _other = fleet.subscribed(0, "second", "c").await;
    fleet.status_becomes("c", json!({"pending": 2})).await;

    fleet.file("src/rules", "deny\n");
    let run = fleet.cli(&["push", "c", "src", "--dry-run", "--rollout", "env=canary,100%"]).await.ok();
    let run = run.says("-allow").says("+deny").says("2 edges online");
    assert!(
        run.stdout.lines().any(|line| line.starts_with("env=canary") && line.ends_with("first")),
        "{run}"
    );
    assert_eq!(fleet.status("c").await["version"], 1);
}

#[tokio::test]
async fn git_never_travels_and_only_a_rule_that_names_a_dot_brings_a_hidden_name_back() {
    let fleet = Fleet::start(0).await;
    let names =
        [".git/config", "module/.git", ".well-known/security.txt", ".env", ".secret.json", "site/a.json"];
    write_tree(fleet.path("site"), &names.map(|name| (name, "")));
    fleet.file("site/.deltafanignore", "!.well-known\r\n!*.json\r\n!.git\r\n");
    let keys = async |flags: &[&str]| {
        fleet.cli(&[&["push", "site", "site"], flags].concat()).await.ok();
        let listed = fleet.api().get("/v1/channels/site/keys").await.json()["keys"].take();
        listed.as_array().unwrap().iter().map(|it| it["key"].as_str().unwrap().to_owned()).collect::<Vec<_>>()
    };
    assert_eq!(keys(&[]).await, [".well-known/security.txt", "site/a.json"]);
    assert_eq!(
        keys(&["--hidden"]).await,
        [".deltafanignore", ".env", ".secret.json", ".well-known/security.txt", "site/a.json"]
    );
}

#[tokio::test]
async fn kubernetes_volume_is_pushed_as_one_generation_or_not_at_all() {
    let fleet = Fleet::start(0).await;
    let volume = std::path::PathBuf::from(fleet.path("volume"));
    // As the kubelet does: write a generation, switch `..data`, mend the links beside it, remove the generation before.
    let write_generation = move |number: u32| {
        let (link, own) =
            (std::os::unix::fs::symlink::<String, std::path::PathBuf>, format!("only-{number}"));
        let names: Vec<_> = (0..30).map(|it| it.to_string()).chain([own.clone()]).collect();
        write_tree(
            volume.join(format!("..{number}")),
            &names.iter().map(|it| (it.as_str(), number.to_string())).collect::<Vec<_>>(),
        );
        link(format!("..{number}"), volume.join("..data_tmp")).unwrap();
        std::fs::rename(volume.join("..data_tmp"), volume.join("..data")).unwrap();
        names.iter().for_each(|name| _ = link(format!("..data/{name}"), volume.join(name)));
        let _ = std::fs::remove_file(volume.join(format!("only-{}", number - 1)));
        let _ = std::fs::remove_dir_all(volume.join(format!("..{}", number - 1)));
    };
    write_generation(1);
    let (stop, stopped) = std::sync::mpsc::channel::<()>();
    let kubelet = std::thread::spawn(move || {
        let is_running = |number: &u32| {
            stopped.recv_timeout(std::time::Duration::from_millis((number % 10).into())).is_err()
        };
        (2..20_000).take_while(is_running).for_each(write_generation);
    });
    let mut pushed = 0;
    eventually("twenty pushes have passed", async || {
        if fleet.cli(&["push", "conf", "volume"]).await.code == Some(0) {
            let listed = fleet.api().get("/v1/channels/conf/keys").await.json()["keys"].take();
            let generation = listed[30]["key"].as_str().unwrap().strip_prefix("only-").unwrap();
            assert_eq!(listed.as_array().unwrap().len(), 31);
            for key in ["0", "29", "9"] {
                assert_eq!(
                    fleet.api().get(&format!("/v1/channels/conf/keys/{key}")).await.text(),
                    generation
                );
            }
            pushed += 1;
        }
        pushed == 20
    })
    .await;
    stop.send(()).unwrap();
    kubelet.join().unwrap();
}

#[tokio::test]
async fn link_that_only_looks_like_a_kubernetes_volume_leads_nowhere() {
    let fleet = Fleet::start(0).await;
    write_tree(fleet.dir(), &[("src/own", ""), ("src/.git/config", ""), ("outside/secret", "")]);
    symlink("../outside", fleet.path("src/..out")).unwrap();
    for target in ["../outside", ".git", "..", "..out"] {
        symlink(target, fleet.path("src/..data")).unwrap();
        fleet.cli(&["push", "c", "src"]).await.ok();
        assert_eq!(keys(&fleet).await, ["own"], "{target}");
        fs::remove_file(fleet.path("src/..data")).unwrap();
    }
}
