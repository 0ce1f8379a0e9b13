//! The memory that checking values takes.

use futures_util::future::join_all;

use crate::fleet::Fleet;

/// One list that is written without a space, as a program would write it.
fn dense_yaml(size_bytes: usize) -> String {
    format!("[{}a]", "a,".repeat(size_bytes / 2 - 2))
}

/// Nearly every second byte names a table.
fn dense_toml(size_bytes: usize) -> String {
    let tables = ".a".repeat(60);
    (0..size_bytes / 128).map(|line| format!("{line}{tables}=1\n")).collect()
}

#[tokio::test]
async fn dense_values_that_come_at_once_are_checked_in_little_memory() {
    let fleet = Fleet::start(0).await;
    let mut values = vec![("a.yaml", dense_yaml(1 << 20)), ("a.toml", dense_toml(512 << 10))];
    values.extend(vec![("a.yaml", dense_yaml(60 << 10)); 8]);
    values.extend(vec![("a.toml", dense_toml(60 << 10)); 8]);
    for number in 0..values.len() {
        let channel = format!("app-{number}");
        fleet.put(&channel, "first.txt", "makes the channel").await;
        fleet.cli(&["channels", "set", &channel, "--validate"]).await.ok();
    }
    let before_bytes = fleet.center.memory_bytes("VmHWM");

    let publish = async |number: usize| {
        let (key, value) = &values[number];
        fleet.put_bytes(&format!("app-{number}"), key, value.as_bytes()).await
    };
    join_all((0..values.len()).map(publish)).await;
    let growth_bytes = fleet.center.memory_bytes("VmHWM") - before_bytes;
    assert!(growth_bytes < 80 << 20, "the center's peak grew by {} MiB", growth_bytes >> 20);
}
