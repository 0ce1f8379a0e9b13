//! Times publishes to small channels, on a thread of its own so that no large response delays them.

use std::time::Duration;

use anyhow::{Context, Result};
use deltafan_client::Config;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use crate::client_edge::ClientEdge;
use crate::clock::{Moment, millis};
use crate::deployment::Deployment;
use crate::deployment::center::Center;
use crate::feed::{KEY, random_value};
use crate::generator::orders::Names;
use crate::report::times::Times;
use crate::report::{Bound, Report};
use crate::requests::http_client;
use crate::run::Run;

/// A publish starts this long after the one before, or when that is acked if that is later.
const PERIOD: Duration = Duration::from_millis(10);
/// The center holds back a channel that changes over 20 times a second, so several take turns.
const CHANNELS: u32 = 8;
const QUIET_WINDOWS: u32 = 3;
const ALLOWED_DELAY_MS: f64 = 50.0;

struct Sample {
    started_at: Moment,
    time: Duration,
}

pub(super) struct Timer<'a> {
    run: &'a Run,
    report: &'a mut Report,
    /// Grows by one sample a period at most, and is emptied at each measurement.
    samples: UnboundedReceiver<Result<Sample>>,
    quiet_p99_ms: f64,
}

impl<'a> Timer<'a> {
    /// Starts publishing, and measures the times while nothing else happens.
    pub(super) async fn start(run: &'a Run, deployment: &Deployment, report: &'a mut Report) -> Result<Self> {
        let center = deployment.center.through(http_client(None)?);
        let mut edges = Vec::new();
        for number in 0..CHANNELS {
            let names = Names { run: format!("{}-bystander-{number}", deployment.names.run), channels: 1 };
            edges.push((ClientEdge::config(deployment, &names)?, names));
        }
        let (sender, samples) = unbounded_channel();
        let (payload_bytes, patience) = (run.options.payload_bytes(), run.options.timeout);
        std::thread::spawn(move || {
            if let Err(error) = publish(&center, edges, payload_bytes, patience, &sender) {
                let _ = sender.send(Err(error));
            }
        });
        let mut timer = Self { run, report, samples, quiet_p99_ms: 0.0 };
        run.progress.phase("timing the bystander while all is quiet");
        timer.next_sample().await?;
        let started_at = Moment::now();
        let times = timer
            .times("quiet", started_at, started_at.after(run.options.duration() * QUIET_WINDOWS))
            .await?;
        timer.quiet_p99_ms = times.percentile_ms(99.0);
        timer.report.add("quiet.p99_ms", "bystander's publish → ack, p99: quiet", timer.quiet_p99_ms, "ms");
        timer.report.add("quiet.max_ms", "  maximum", times.percentile_ms(100.0), "ms");
        Ok(timer)
    }

    /// Measures beside a call that is made again and again for `--duration`.
    pub(super) async fn beside_repeated(
        &mut self,
        key: &str,
        label: &str,
        mut call: impl AsyncFnMut() -> Result<()>,
    ) -> Result<()> {
        let until = Moment::now().after(self.run.options.duration());
        let repeating = async {
            loop {
                call().await?;
                if Moment::now() >= until {
                    return Ok(());
                }
            }
        };
        self.beside(key, label, repeating).await
    }

    /// Measures until `work` is done, and for at least `--duration`, since the servers may finish it later.
    pub(super) async fn beside<T>(
        &mut self,
        key: &str,
        label: &str,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        self.run.progress.phase(format!("timing the bystander beside {label}"));
        // The call's preparation may have been a large write, and is no part of the call.
        let prepared_at = Moment::now();
        while self.next_sample().await?.started_at < prepared_at {}
        let (key, started_at) = (format!("beside.{key}"), Moment::now());
        let outcome = work.await.with_context(|| format!("while measuring {label}"))?;
        self.report.add_detail(&format!("{key}.work_ms"), millis(started_at.elapsed()).round());
        let until = Moment::now().max(started_at.after(self.run.options.duration()));
        let times = self.times(&key, started_at, until).await?;
        self.report
            .add(&format!("{key}.p99_ms"), &format!("beside {label}"), times.percentile_ms(99.0), "ms")
            .target(Bound::AtMost(self.quiet_p99_ms + ALLOWED_DELAY_MS), "");
        self.report.add(&format!("{key}.max_ms"), "  maximum", times.percentile_ms(100.0), "ms");
        Ok(outcome)
    }

    /// The times of the publishes that were under way between two moments, and of the next.
    async fn times(&mut self, key: &str, from: Moment, until: Moment) -> Result<Times> {
        let (mut times, mut samples) = (Times::default(), 0);
        loop {
            let Sample { started_at, time } = self.next_sample().await?;
            if started_at.after(time) >= from {
                times.record_in_series(time, PERIOD);
                samples += 1;
            }
            if started_at > until {
                self.report.add_detail(&format!("{key}.samples"), samples);
                return Ok(times);
            }
        }
    }

    async fn next_sample(&mut self) -> Result<Sample> {
        self.samples.recv().await.context("the bystander's thread has ended")?
    }
}

/// Publishes until nobody takes the samples.
#[tokio::main(flavor = "current_thread")]
async fn publish(
    center: &Center,
    settings: Vec<(Config, Names)>,
    payload_bytes: usize,
    patience: Duration,
    samples: &UnboundedSender<Result<Sample>>,
) -> Result<()> {
    let mut edges = Vec::new();
    for (config, names) in settings {
        let first = center.put(&names.channel(0), KEY, random_value(payload_bytes)).await?;
        edges.push_mut(ClientEdge::start(center.clone(), config, names, patience)?).await_ack(&first).await?;
    }
    loop {
        for edge in &mut edges {
            let started_at = Moment::now();
            let time = edge.time_put(KEY, random_value(payload_bytes)).await?;
            if samples.send(Ok(Sample { started_at, time })).is_err() {
                return Ok(());
            }
            tokio::time::sleep(PERIOD.saturating_sub(time)).await;
        }
    }
}
