//! A stream of purges through a real agent, with default settings: each runs once, in order, and soon.

mod growth;
mod sink;

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use deltafan_api::Published;
use deltafan_core::Version;
use futures_util::{StreamExt, TryStreamExt};

use self::growth::Growth;
use self::sink::{Ran, Sink};
use crate::clock::Moment;
use crate::deployment::Deployment;
use crate::feed::{random_value, schedule};
use crate::fleet::Misdelivery;
use crate::generator::orders::Faults;
use crate::report::times::Times;
use crate::report::{Bound, Report};
use crate::requests::CONCURRENT_PUBLISHES;
use crate::run::Run;

struct Purge {
    path: String,
    number: u64,
    version: Version,
    due_at: Moment,
}

pub(super) async fn purges(run: &Run, deployment: &mut Deployment, report: &mut Report) -> Result<()> {
    let (options, directory) = (&run.options, run.directory.path());
    let (rate, duration, batch) = (options.rate(), options.duration(), options.exec_batch());
    let (center, names) = (deployment.center.clone(), deployment.names.clone());
    let (channel, agent_directory) = (names.channel(0), directory.join("agent"));

    let mut sink = Sink::create(directory.join("purged"))?;
    let flags = [format!("--exec={}", sink.command())].into_iter();
    let flags = flags.chain(batch.map(|most| format!("--exec-batch={most}")));
    let mut agent = deployment.start_agent(run, &agent_directory, flags)?;
    let send = async |due_at| {
        let path = format!("/{}", random_value(options.payload_bytes() - 1));
        // Only in a batch does the agent end each body with a line break.
        let body = if batch.is_some() { path.clone() } else { format!("{path}\n") };
        let Published { number, version, .. } = center.send_message(&channel, body, None).await?;
        anyhow::Ok(Purge { path, number: number.context("a message has no number")?, version, due_at })
    };
    // The agent's start is no part of any purge's delay.
    let first = send(Moment::now()).await?;
    center.await_acks(&names, first.version, 1, options.timeout).await?;
    check(&[first], &sink.take(1, options.timeout).await?)?;

    run.progress
        .phase(format!("sending {rate} purges a second for {}", humantime::format_duration(duration)));
    let count = ((duration.as_secs_f64() * f64::from(rate)) as u64).max(1);
    let (started_at, servers) = (Moment::now(), deployment.own_servers()?);
    let sending = async {
        let sends = schedule(count, rate).map(|(_, due_at)| send(due_at));
        let sent: Vec<_> = sends.buffer_unordered(CONCURRENT_PUBLISHES).try_collect().await?;
        Ok((sent, started_at.elapsed()))
    };
    let programs = [
        ("center", &mut servers.center, directory.join(&names.run).join("center")),
        ("relay", &mut servers.relays[0], run.relay_directory().join(format!("{}-relay-0", names.run))),
        ("agent", &mut agent, agent_directory),
    ];
    let patience = options.timeout + Duration::from_secs(1) / rate;
    let ((mut sent, elapsed), ran, growth) =
        tokio::try_join!(sending, sink.take(count as usize, patience), Growth::watch(programs, duration))?;
    agent.ensure_running()?;
    sent.sort_unstable_by_key(|purge| purge.number);
    check(&sent, &ran)?;

    let last = sent.last().context("nothing was sent")?;
    let status = center.wait(&channel, last.version, 100, options.timeout).await?;
    ensure!(status.reached == Some(true), "the last purge ran, and the center counts {:?}", status.counts);

    report.add("purges", "purges, each run once and in order", ran.len() as f64, "");
    report
        .add("purges_per_second", "  sent a second", count as f64 / elapsed.max(duration).as_secs_f64(), "")
        .target(Bound::AtLeast(0.95 * f64::from(rate)), "");
    let delays: Times = sent.iter().zip(&ran).map(|(purge, ran)| ran.at - purge.due_at).collect();
    report.add("delay_ms.p50", "due → the command has it, median", delays.median_ms(), "ms");
    report.add("delay_ms.p99", "  p99", delays.percentile_ms(99.0), "ms").target(Bound::AtMost(1000.0), "");
    growth.iter().for_each(|growth| growth.add_to(report));
    report.add_delivery("deltafan", delays);
    Ok(())
}

/// The command must have been given exactly what was sent, in the center's order.
fn check(sent: &[Purge], ran: &[Ran]) -> Result<()> {
    let Some(index) = (0..sent.len()).find(|&at| ran.get(at).is_none_or(|ran| ran.path != sent[at].path))
    else {
        return Ok(());
    };
    let (number, one) = (sent[index].number, Faults::default());
    let place = ran.get(index).map(|ran| sent.iter().position(|purge| purge.path == ran.path));
    let (faults, cause) = match place {
        None => (Faults { lost: (sent.len() - index) as u64, ..one }, "nothing more ran"),
        Some(None) => (Faults { wrong: 1, ..one }, "something ran that was never sent"),
        Some(Some(place)) if place < index => (Faults { repeated: 1, ..one }, "an earlier one ran again"),
        Some(Some(place)) => (Faults { lost: (place - index) as u64, ..one }, "a later one ran"),
    };
    bail!(Misdelivery { faults, cause: format!("purge {number} was next, and {cause}") })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn purges_that_are_skipped_repeated_or_changed_are_found() {
        let at = Moment::now();
        let faults_of = |ran: &str| {
            let purge = |(number, path): (u64, char)| Purge {
                path: path.into(),
                number,
                version: Version::ZERO,
                due_at: at,
            };
            let sent: Vec<_> = (1..).zip("abc".chars()).map(purge).collect();
            let ran: Vec<_> = ran.chars().map(|path| Ran { path: path.into(), at }).collect();
            let Faults { lost, repeated, wrong } =
                check(&sent, &ran).err()?.downcast::<Misdelivery>().unwrap().faults;
            Some([lost, repeated, wrong])
        };
        assert_eq!(faults_of("abc"), None);
        assert_eq!(faults_of("a"), Some([2, 0, 0]));
        assert_eq!(faults_of("ac"), Some([1, 0, 0]));
        assert_eq!(faults_of("aba"), Some([0, 1, 0]));
        assert_eq!(faults_of("axc"), Some([0, 0, 1]));
    }
}
