//! `deltafan bridge kafka`, against librdkafka's mock cluster and with librdkafka's producer and consumer.

mod bookmarks;
mod events;
mod messages;
mod records;

use std::process::Stdio;

use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdin, ChildStdout};

use crate::fleet::*;

const TOPIC: &str = "prices";

struct Kafka {
    address: String,
    orders: ChildStdin,
    responses: Lines<BufReader<ChildStdout>>,
    _process: Child,
}

impl Kafka {
    async fn start(partitions: u32) -> Self {
        let mut command =
            tokio::process::Command::from(tool("python3", &[&project_path("tests/kafka/broker.py")]));
        let mut process =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true).spawn().unwrap();
        let (orders, responses) =
            (process.stdin.take().unwrap(), BufReader::new(process.stdout.take().unwrap()).lines());
        let mut kafka = Self { address: String::new(), orders, responses, _process: process };
        kafka.address = kafka.ask(json!(["address"])).await.as_str().unwrap().to_owned();
        kafka.ask(json!(["create", TOPIC, partitions])).await;
        kafka
    }

    /// Calls a method of the script's `Broker`.
    async fn ask(&mut self, order: Value) -> Value {
        self.orders.write_all(format!("{order}\n").as_bytes()).await.unwrap();
        serde_json::from_str(&within("the broker", self.responses.next_line()).await.unwrap().unwrap())
            .unwrap()
    }

    /// Each record is a partition, a key and a value.
    async fn produce(&mut self, records: Value) {
        self.ask(json!(["produce", TOPIC, records, "none"])).await;
    }

    fn bridge<'a>(&'a self, flags: &'a str) -> Vec<&'a str> {
        ["bridge", "kafka", "--brokers", &self.address, "--topic", TOPIC]
            .into_iter()
            .chain(flags.split(' '))
            .collect()
    }
}

/// Waits until the bridge has read this many records of the topic.
async fn has_read(fleet: &Fleet, channel: &str, records: u64) {
    eventually(&format!("{records} records are read"), async || read_so_far(fleet, channel).await == records)
        .await;
}

async fn read_so_far(fleet: &Fleet, channel: &str) -> u64 {
    let reply = fleet.api().get(&format!("/v1/channels/{channel}/bookmarks")).await.expect(200).json();
    reply["bookmarks"].as_object().unwrap().values().map(|offset| offset.as_u64().unwrap()).sum()
}

/// A channel's keys and values, as a relay serves them.
async fn content(fleet: &Fleet, channel: &str) -> Value {
    let newest =
        fleet.api().get(&format!("/v1/channels/{channel}")).await.expect(200).json()["version"].clone();
    let path = format!("/v1/channels/{channel}/updates?since=0");
    let update = eventually_some("the relay has the newest version", async || {
        let reply = fleet.relay_api(0).get(&path).await;
        (reply.status == 200).then(|| reply.json()).filter(|update| update["version"] == newest)
    });
    let changes = update.await["changes"].as_array().unwrap().clone();
    changes.iter().map(|it| (it["key"].as_str().unwrap(), it["value"].clone())).collect()
}
