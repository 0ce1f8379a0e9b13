//! The scenarios. Each drives a deployment and adds its figures to the report; an error fails the run.

mod bad_rollout;
mod baseline;
mod bystander;
mod churn;
mod cold_edges;
mod disruption;
mod edit;
mod footprint;
mod huge_channel;
mod kafka;
mod large_channel;
mod ledger;
mod links;
mod nacos;
mod open_loop;
mod polls;
mod purges;
mod steady;
mod thin_links;
mod tiers;

use anyhow::Result;

use crate::deployment::Deployment;
use crate::options::Scenario;
use crate::report::Report;
use crate::run::Run;

pub(crate) async fn play(run: &Run, deployment: &mut Deployment, report: &mut Report) -> Result<()> {
    if deployment.servers.is_none() {
        report.note(
            "The servers run elsewhere, so there is no floor, and their CPU and memory are not measured.",
        );
    }
    let outcome = match run.options.scenario() {
        Scenario::Steady => steady::steady(run, deployment, report).await,
        Scenario::Scale => steady::scale(run, deployment, report).await,
        Scenario::Burst => open_loop::burst(run, deployment, report).await,
        Scenario::Messages => open_loop::messages(run, deployment, report).await,
        Scenario::Memory => footprint::memory(run, deployment, report).await,
        Scenario::Agent => footprint::agent(run, deployment, report).await,
        Scenario::Devices => footprint::devices(run, deployment, report).await,
        Scenario::RelayKill => disruption::relay_kill(run, deployment, report).await,
        Scenario::Tiers => tiers::tiers(run, deployment, report).await,
        Scenario::Links => links::links(run, deployment, report).await,
        Scenario::Offline => disruption::offline(run, deployment, report).await,
        Scenario::SlowReaders => disruption::slow_readers(run, deployment, report).await,
        Scenario::LargeChannel => large_channel::large_channel(run, deployment, report).await,
        Scenario::BadRollout => bad_rollout::bad_rollout(run, deployment, report).await,
        Scenario::Churn => churn::churn(run, deployment, report).await,
        Scenario::Purges => purges::purges(run, deployment, report).await,
        Scenario::Polls => polls::polls(run, deployment, report).await,
        Scenario::Nacos => nacos::nacos(run, deployment, report).await,
        Scenario::Bystander => bystander::bystander(run, deployment, report).await,
        Scenario::Ledger => ledger::ledger(run, deployment, report).await,
        Scenario::Baseline => baseline::baseline(run, deployment, report).await,
        Scenario::Edit => edit::edit(run, deployment, report).await,
        Scenario::ThinLinks => thin_links::thin_links(run, deployment, report).await,
        Scenario::HugeChannel => huge_channel::huge_channel(run, deployment, report).await,
        Scenario::Kafka => kafka::kafka(run, deployment, report).await,
        Scenario::ColdEdges => cold_edges::cold_edges(run, deployment, report).await,
    };
    // A server that died is the cause of whatever else went wrong, and a failure even if nothing did.
    if let Some(servers) = &mut deployment.servers {
        servers.ensure_running()?;
    }
    outcome
}
