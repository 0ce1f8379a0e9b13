//! The relay's memory while edges of every kind catch up on a large channel that keeps changing.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use deltafan_api::PublishRequest;
use deltafan_client::{Client, LocalCopy};
use deltafan_core::protocol::{Assembler, FromEdge, ToEdge};
use deltafan_core::replica::{Received, Step};
use deltafan_core::{Change, Manifest, Replica};
use futures_util::future::try_join_all;
use futures_util::{SinkExt, StreamExt};
use reqwest::Method;
use tokio_tungstenite::tungstenite::Message;

use crate::client_edge::ClientEdge;
use crate::clock::Moment;
use crate::deployment::Deployment;
use crate::feed::{KEY, noise, random_value};
use crate::fleet::Misdelivery;
use crate::process::usage::Peaks;
use crate::report::{Bound, Report};
use crate::run::Run;

/// Of each kind: the Rust client from nothing, a stock client from nothing, and a stock client from a version of its own.
const EDGES_OF_A_KIND: u32 = 20;
/// Half of `--size` is in blobs of this size, and half in values that stay in memory.
const VALUE_BYTES: [u64; 2] = [1 << 20, 16 << 10];
const ARRIVAL_SPAN: Duration = Duration::from_secs(4);
const CHANGE_PERIOD: Duration = Duration::from_millis(200);

pub(super) async fn cold_edges(run: &Run, deployment: &mut Deployment, report: &mut Report) -> Result<()> {
    run.progress.phase("filling the channel");
    let (config, channel) = (ClientEdge::config(deployment, &deployment.names)?, deployment.names.channel(0));
    let client = Client::start(config.clone())?;
    let (mut subscription, mut versions) = (client.subscribe(channel.clone())?, Vec::new());
    // Each version after the first replaces a twentieth of the values.
    for round in 0..=u64::from(EDGES_OF_A_KIND) {
        let keys = VALUE_BYTES
            .iter()
            .flat_map(|&size| (0..run.options.size_bytes() / 2 / size).map(move |it| (size, it)));
        let keys = keys.filter(|(_, number)| round == 0 || number % u64::from(EDGES_OF_A_KIND) == round - 1);
        let changes =
            keys.map(|(size, number)| Ok(Change::put(format!("{size}-{number}").parse()?, noise(size))));
        let request =
            PublishRequest { changes: changes.collect::<Result<_>>()?, ..PublishRequest::default() };
        deployment
            .center
            .call::<serde_json::Value>(Method::POST, &format!("channels/{channel}/versions"), &request)
            .await?;
        versions.push(subscription.next().await?.to_general());
    }
    versions.pop();

    run.progress.phase("60 edges arrive");
    let relay = &deployment.own_servers()?.relays[0];
    let (before_kib, peaks, started_at) = (relay.usage.heap_kib()?, Peaks::of_heaps([relay]), Moment::now());
    let deployment = &*deployment;
    let arrive = async |number: u32| {
        tokio::time::sleep(ARRIVAL_SPAN * number / (3 * EDGES_OF_A_KIND)).await;
        if !number.is_multiple_of(3) {
            return catch_up_as_stock(
                deployment,
                versions.get(number as usize / 3).filter(|_| number % 3 == 2),
            )
            .await;
        }
        let copy =
            LocalCopy::open_on_disk(channel.clone(), run.directory.path().join(format!("copy-{number}")))?;
        let mut config = config.clone();
        config.edge = None;
        Ok(Client::start(config)?.resume(copy)?.next().await.map(drop)?)
    };
    let keep_changing = async {
        loop {
            deployment.center.put(&channel, KEY, random_value(run.options.payload_bytes())).await?;
            tokio::time::sleep(CHANGE_PERIOD).await;
        }
    };
    let arrivals =
        tokio::time::timeout(10 * run.options.timeout, try_join_all((0..3 * EDGES_OF_A_KIND).map(arrive)));
    tokio::select! {
        arrived = arrivals => arrived.context("some edges never caught up")??,
        failed = keep_changing => return failed,
    };
    report.add("catch_up_s", "60 edges have caught up after", started_at.elapsed().as_secs_f64(), "s");
    let grown_mib = (peaks.end()[0] - before_kib) / 1024.0;
    report.add("relay_mib", "the relay's heap before them", before_kib / 1024.0, "MiB");
    report
        .add("relay_growth_mib", "  grew by at most", grown_mib, "MiB")
        .target(Bound::AtMost(256.0), "for 100 MiB");
    Ok(())
}

/// Takes one update as JSON, and checks it.
async fn catch_up_as_stock(deployment: &Deployment, held: Option<&Received<Manifest>>) -> Result<()> {
    let url = format!("ws://{}/v1/ws?token={}", deployment.relays[0].address, deployment.edge_token.token);
    let (mut socket, _) = tokio_tungstenite::connect_async(url).await?;
    let (mut replica, mut assembler) =
        (Replica::new(deployment.names.channel(0), held.cloned()), Assembler::default());
    socket.send(Message::text(serde_json::to_string(&FromEdge::Subscribe(replica.subscription()))?)).await?;
    while let Some(message) = socket.next().await {
        if let Message::Text(text) = message?
            && let ToEdge::Update(part) = ToEdge::parse(text.as_bytes())?
            && let Some(update) = assembler.push(part)?
        {
            let is_right = matches!(replica.receive(update, &deployment.update_key), Step::Apply(_));
            ensure!(is_right, Misdelivery::wrong(1, "a stock edge cannot take its update".into()));
            return Ok(());
        }
    }
    bail!("the relay closed a stock edge's connection")
}
