//! A backlog of Kafka records, through a real bridge into a channel.

use std::path::Path;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use deltafan_api::{Bookmarks, ChannelInfo};
use deltafan_core::{Change, Manifest};
use serde_json::{Value, json};

use crate::clock::Moment;
use crate::deployment::{CLI_ROLE, Deployment};
use crate::fleet::Misdelivery;
use crate::process::{Priority, Process, Program};
use crate::report::{Bound, Report};
use crate::run::Run;

const BROKER: &str = include_str!("../../../tests/kafka/broker.py");
const TOPIC: &str = "records";
/// The mock cluster keeps 5 MiB of each partition, so there are enough to hold the backlog with this much in each.
const PARTITION_BYTES: usize = 4 << 20;
const RECORD_OVERHEAD_BYTES: usize = 32;
/// Every key is written this many times, so that most versions replace values.
const WRITES_PER_KEY: usize = 4;
const POLL: Duration = Duration::from_millis(20);
const PATIENCE: Duration = Duration::from_secs(300);

pub(super) async fn kafka(run: &Run, deployment: &mut Deployment, report: &mut Report) -> Result<()> {
    let (records, size) = (run.options.records as usize, run.options.payload_bytes());
    let (keys, partitions) = (
        records.div_ceil(WRITES_PER_KEY),
        (records * (size + RECORD_OVERHEAD_BYTES)).div_ceil(PARTITION_BYTES),
    );
    let (directory, cores, names) = (run.directory.path(), &run.placement.others, deployment.names.clone());
    deployment.own_servers()?;

    run.progress.phase(format!("producing {records} records in {partitions} partitions"));
    let python = Program::Installed(Path::new("python3"));
    let mut broker =
        Process::spawn("broker".into(), python, &["-c".into(), BROKER.into()], cores, directory)?;
    let address = ask(&mut broker, json!(["address"])).await?;
    ask(&mut broker, json!(["create", TOPIC, partitions])).await?;
    ask(&mut broker, json!(["flood", TOPIC, partitions, records, keys, size])).await?;

    for (key, label, is_of_messages) in [("keys", "as keys", false), ("messages", "as messages", true)] {
        run.progress.phase(format!("bridging them {label}"));
        let channel = format!("{}-{key}", names.run);
        let mut arguments = vec![
            "bridge".into(),
            "kafka".into(),
            format!("--brokers={}", address.as_str().unwrap_or_default()),
            format!("--topic={TOPIC}"),
            format!("--channel={channel}"),
            format!("--url={}", deployment.center.url()),
            format!("--token-file={}", directory.join(&names.run).join("center/admin.token").display()),
        ];
        arguments.extend(is_of_messages.then(|| "--messages".into()));
        let started_at = Moment::now();
        let mut bridge = Process::spawn_at(
            Priority::Normal,
            key.into(),
            Program::Role(CLI_ROLE),
            &arguments,
            cores,
            directory,
        )?;
        loop {
            let Bookmarks { bookmarks } =
                deployment.center.get(&format!("channels/{channel}/bookmarks")).await?;
            if bookmarks.values().sum::<u64>() >= records as u64 {
                break;
            }
            bridge.ensure_running()?;
            ensure!(started_at.elapsed() < PATIENCE, bridge.failure("did not get through the records"));
            tokio::time::sleep(POLL).await;
        }
        let rate = records as f64 / started_at.elapsed().as_secs_f64();
        let figure =
            report.add(&format!("{key}.records_per_second"), &format!("records a second, {label}"), rate, "");
        figure.target(Bound::AtLeast(20_000.0), "");
        let info: ChannelInfo = deployment.center.get(&format!("channels/{channel}")).await?;
        report.add(&format!("{key}.versions"), "  in versions", info.version.get() as f64, "");
        report.add(
            &format!("{key}.bridge_mib"),
            "  the bridge's memory",
            bridge.usage.resident_kib()? / 1024.0,
            "MiB",
        );

        let is_right = if is_of_messages {
            deployment.center.get::<u64>(&format!("channels/{channel}/keys/last")).await? == records as u64
        } else {
            info.digest == Some(expected(records, keys, size)?.digest())
        };
        if !is_right {
            bail!(Misdelivery::wrong(1, format!("the channel differs from the topic, bridged {label}")));
        }
    }
    Ok(())
}

async fn ask(broker: &mut Process, order: Value) -> Result<Value> {
    broker.write_line(order.to_string().as_bytes()).await?;
    Ok(serde_json::from_str(&broker.read_line().await?)?)
}

/// What the broker's `flood` leaves under each key.
fn expected(records: usize, keys: usize, size: usize) -> Result<Manifest> {
    let change = |number| {
        Ok(Change::put(format!("key-{}", number % keys).parse()?, format!("{number:.<size$}")).into_general())
    };
    Ok(Manifest::from_changes((records - keys..records).map(change).collect::<Result<Vec<_>>>()?))
}
