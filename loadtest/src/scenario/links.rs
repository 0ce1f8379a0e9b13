//! The link on TCP beside the link on QUIC, each with a center, relays and a fleet of its own.

use anyhow::{Result, ensure};
use deltafan_api::RelayList;

use super::steady::{AT_FULL_SIZE, add_last_ack};
use crate::deployment::Deployment;
use crate::deployment::local::Variant;
use crate::product::Product;
use crate::report::{Bound, Report};
use crate::rounds::Rounds;
use crate::run::Run;

pub(super) async fn links(run: &Run, deployment: &mut Deployment, report: &mut Report) -> Result<()> {
    let mut other = Deployment::open(run, Variant { link: Some("tcp"), ..Variant::default() }).await?;
    let (mut quic, mut tcp) =
        tokio::try_join!(Product::connect(run, deployment), Product::connect(run, &mut other))?;
    let (mut on_quic, mut on_tcp) = (Rounds::default(), Rounds::default());
    for round in 1..=run.options.rounds {
        run.progress.phase(format!("round {round} of {}", run.options.rounds));
        on_quic.play(run, &mut quic).await?;
        on_tcp.play(run, &mut tcp).await?;
    }
    for (product, kind) in [(&mut quic, "quic"), (&mut tcp, "tcp")] {
        product.deployment.own_servers()?.ensure_running()?;
        let RelayList { relays } = product.deployment.center.get("relays").await?;
        ensure!(relays.iter().all(|relay| relay.link.as_deref() == Some(kind)), "a link is not on {kind}");
    }

    add_last_ack(report, &on_quic);
    let (quic_ms, tcp_ms) = (on_quic.last_ack.median_ms(), on_tcp.last_ack.median_ms());
    report.add("tcp_last_ack_ms.p50", "  with the links on TCP", tcp_ms, "ms");
    report
        .add("tcp_over_quic", "  TCP ÷ QUIC", tcp_ms / quic_ms, "×")
        .target(Bound::AtMost(1.1), AT_FULL_SIZE);
    report.add_delivery("quic", on_quic.delivery);
    report.add_delivery("tcp", on_tcp.delivery);
    Ok(())
}
