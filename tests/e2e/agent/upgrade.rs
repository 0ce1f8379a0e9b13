//! `tests/fixtures/agent-format-1` is what the agent of release 0.1.0 kept after three versions and a renewal of its
//! token, against the servers of `fleet-format-1`. Never edit it.

use std::fs;
use std::os::unix::fs::MetadataExt;

use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::net::TcpListener;

use super::*;

/// The token that an agent shows to a relay.
async fn token_in_use(fleet: &Fleet) -> String {
    let relay = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let _agent =
        fleet.agent(&[], "edge", "site", &["--relay", &format!("http://{}", relay.local_addr().unwrap())]);
    within("the agent connects", async {
        let mut lines = BufReader::new(relay.accept().await.unwrap().0).lines();
        loop {
            if let Some((_, token)) = lines.next_line().await.unwrap().unwrap().split_once("Bearer ") {
                return token.to_owned();
            }
        }
    })
    .await
}

#[tokio::test]
async fn directory_of_release_0_1_carries_on_with_no_fetch_and_no_reload() {
    let mut fleet = Fleet::start(0).await;
    fleet.center.kill();
    fs::remove_dir_all(fleet.center.data_dir()).unwrap();
    let servers = read_tree(project_path("tests/fixtures/fleet-format-1"));
    let servers = servers.into_iter().filter(|(name, _)| !name.starts_with(".edge"));
    for (name, bytes) in servers.chain(read_tree(project_path("tests/fixtures/agent-format-1"))) {
        fleet.file(&name, bytes);
    }
    // Git keeps no modes. These are the release's.
    shell(&fleet, "chmod -R u=rwX,g=rX,o= edge && chmod 700 .edge.deltafan").await.ok();
    fleet.center.restart().await;
    fleet.center.ready().await;
    fleet.admin_token = fs::read_to_string(fleet.admin_token_file()).unwrap().trim().into();
    fleet.put("site", "kept", "same").await;
    for page in ["one", "two"] {
        fleet.put("site", "pages/index", page).await;
    }
    fleet.add_relay("eu", &[]).await;
    let inodes = || ["edge", "edge/kept"].map(|name| fs::metadata(fleet.path(name)).unwrap().ino());
    let old_trees = || read_tree(fleet.path(".edge.deltafan")).keys().any(|name| name.starts_with("retired"));
    let (before, stored) = (inodes(), fs::read(fleet.path(".edge.deltafan/token")).unwrap());
    assert!(old_trees());

    let renewed = token_in_use(&fleet).await;
    assert_ne!(renewed, lines(&fleet, "edge.token")[0]);
    assert!(String::from_utf8_lossy(&stored).contains(&renewed));

    let agent = fleet.agent(&[0], "edge", "site", &["--reload", "echo $DELTAFAN_VERSION >> reloads"]);
    acked(&fleet, "site", 3).await;
    assert_eq!(files(&fleet, "edge"), json!({"kept": "same", "pages/index": "two"}));
    assert!(!agent.log().contains("received") && !old_trees());

    fleet.put("site", "pages/index", "three").await;
    acked(&fleet, "site", 4).await;
    assert_eq!(files(&fleet, "edge"), json!({"kept": "same", "pages/index": "three"}));
    assert_eq!((lines(&fleet, "reloads"), inodes()), (vec!["4".to_owned()], before));
}
