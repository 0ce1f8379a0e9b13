//! Heavy calls about edges and relays.

use anyhow::{Result, ensure};
use deltafan_api::{Counts, ForgetRequest, Forgotten, Plan, PublishRequest, RelayList, Wave};
use deltafan_core::Change;
use futures_util::future::try_join_all;
use reqwest::Method;

use super::timer::Timer;
use super::{PAGE, poll_until, read};
use crate::deployment::Deployment;
use crate::deployment::center::Center;
use crate::feed::{KEY, random_value};
use crate::generator::orders::{Names, POISON_KEY};
use crate::product::Product;
use crate::run::Run;
use crate::scripted::{Cast, ScriptedRelays};

const WHY_CALLERS: u32 = 10;

/// The first edge of `everywhere` follows every channel.
pub(super) async fn search_and_plan(
    timer: &mut Timer<'_>,
    center: &Center,
    names: &Names,
    everywhere: &Cast,
) -> Result<()> {
    let search = async || read(center, "edges?search=no-such-edge").await;
    timer.beside_repeated("edge_search", "edge searches that match nothing", search).await?;

    let show = async || read(center, &format!("edges/{}", everywhere.edge_id(0))).await;
    timer.beside_repeated("show_edge", "showing an edge that follows every channel", show).await?;

    let body = serde_json::to_vec(&PublishRequest {
        changes: vec![Change::put(KEY.parse()?, "planned")],
        rollout: Some(Plan::new(Wave::parse_list("1%,10%,50%,100%")?)),
        ..PublishRequest::default()
    })?;
    let path = format!("channels/{}/dry-run", names.channel(0));
    let plan = async || center.call_and_discard(Method::POST, &path, body.clone()).await;
    timer.beside_repeated("rollout_dry_run", "dry runs of a rollout to every edge", plan).await
}

/// The relay of `everywhere` has been killed. It returns empty, which makes its edge offline.
pub(super) async fn forget_edge(
    run: &Run,
    timer: &mut Timer<'_>,
    deployment: &mut Deployment,
    everywhere: Cast,
) -> Result<()> {
    run.progress.phase("taking the edge that follows every channel offline");
    let request =
        ForgetRequest { edges: vec![everywhere.edge_id(0).parse()?], relay: None, ..Default::default() };
    let mut empty =
        ScriptedRelays::start(run, deployment, Cast { channels: Vec::new(), ..everywhere }).await?;
    empty.await_settled(run).await?;
    timer.beside("forget_edge", "forgetting that edge", forget(&deployment.center, request, 1)).await
}

pub(super) async fn forget_relay(
    run: &Run,
    timer: &mut Timer<'_>,
    deployment: &mut Deployment,
) -> Result<()> {
    let (center, edges) = (deployment.center.clone(), run.options.edges);
    run.progress.phase(format!("losing a scripted relay with {edges} edges"));
    let names = Names { run: format!("{}-lost", deployment.names.run), channels: 1 };
    center.put(&names.channel(0), KEY, random_value(run.options.payload_bytes())).await?;
    let cast = Cast { channels: vec![(names.channel(0), edges)], names, relays: 1 };
    let name = cast.relay_name(0).parse()?;
    ScriptedRelays::start(run, deployment, cast).await?.await_settled(run).await?;
    poll_until(run, "the center to notice that a relay is gone", async || {
        let RelayList { relays } = center.get("relays").await?;
        Ok(relays.iter().any(|relay| relay.relay == name && !relay.connected))
    })
    .await?;
    let forgetting = forget(
        &center,
        ForgetRequest { edges: Vec::new(), relay: Some(name), ..Default::default() },
        edges.into(),
    );
    timer.beside("forget_relay", "forgetting a relay with as many edges as the fleet", forgetting).await
}

async fn forget(center: &Center, request: ForgetRequest, expected_edges: u64) -> Result<()> {
    let Forgotten { edges } = center.call(Method::POST, "forget", &request).await?;
    ensure!(edges == expected_edges, "the center forgot {edges} edges, and not {expected_edges}");
    Ok(())
}

/// Makes every real edge fail for a reason of its own, and then asks about them.
pub(super) async fn explain_failures(
    run: &Run,
    timer: &mut Timer<'_>,
    product: &mut Product<'_>,
) -> Result<()> {
    run.progress.phase("making every edge fail");
    let (center, channel) = (&product.deployment.center, product.fleet.names.channel(0));
    let version = center.put(&channel, POISON_KEY, random_value(run.options.payload_bytes())).await?.version;
    product.fleet.reach(run, version).await?;
    let all_failed = Counts { failed: run.options.edges.into(), ..Counts::default() };
    center.await_counts(&channel, version, all_failed, run.options.timeout).await?;

    let ask = async |resource: &str| read(center, &format!("channels/{channel}/{resource}")).await;
    let why = async || try_join_all((0..WHY_CALLERS).map(|_| ask("why"))).await.map(drop);
    timer.beside_repeated("why", "ten calls of why at once, with every edge failed", why).await?;
    timer.beside_repeated("status", "the status of those edges", async || ask("status").await).await?;
    timer.beside_repeated("history", "their channel's history", async || ask("versions").await).await?;
    let edges = async || ask(&format!("edges?state=failed&limit={PAGE}")).await;
    timer.beside_repeated("edges", "the list of those edges", edges).await
}
