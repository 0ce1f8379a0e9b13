//! The deltafan load tester.
//!
//! The process that the user starts is the *conductor*: it starts or finds a [`deployment`], attaches a
//! [`fleet`] of [`generator`] processes, plays a [`scenario`] and prints the [`report`]. The center, the
//! relays, the agent, the generators and the [`floor`] are this same executable under other names, so one build
//! is enough. It reaches the servers only as any user does, through their flags, their API and the edge protocol,
//! except that [`scripted`] relays speak the link.

mod bottleneck;
mod client_edge;
mod clock;
mod deployment;
mod feed;
mod fleet;
mod floor;
mod generator;
mod limits;
mod mix;
mod options;
mod process;
mod product;
mod reference;
mod report;
mod requests;
mod rounds;
mod run;
mod scenario;
mod scripted;
mod wire;

use std::fs::File;
use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Context, Result};
use tokio::signal::unix::{SignalKind, signal};

use crate::deployment::local::{CENTER_ROLE, RELAY_ROLE, Variant};
use crate::deployment::{CLI_ROLE, Deployment};
use crate::fleet::Misdelivery;
use crate::options::Options;
use crate::report::Report;
use crate::run::Run;

const INTERRUPTED: u8 = 130;

fn main() -> ExitCode {
    let name = std::env::args_os().next().unwrap_or_default();
    let succeeded = |()| ExitCode::SUCCESS;
    let outcome = match name.to_str().unwrap_or_default() {
        CENTER_ROLE => Ok(deltafan_center::main()),
        RELAY_ROLE => Ok(deltafan_relay::main()),
        CLI_ROLE => Ok(deltafan::main()),
        generator::ROLE => generator::main().map(succeeded),
        scripted::ROLE => scripted::main().map(succeeded),
        floor::ROLE => floor::main().map(succeeded),
        process::launch::ROLE => process::launch::main().map(succeeded),
        _ => conduct(Options::from_command_line()),
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}

// One thread: the kernel kills a child when the thread that started it ends.
#[tokio::main(flavor = "current_thread")]
async fn conduct(options: Options) -> Result<ExitCode> {
    let mut interruptions = [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()]
        .into_iter()
        .map(signal)
        .collect::<io::Result<Vec<_>>>()?;
    let mut interrupted = async || {
        futures_util::future::select_all(interruptions.iter_mut().map(|signal| Box::pin(signal.recv())))
            .await;
    };
    let run = Run::prepare(options)?;
    // Opened now, so that a bad path does not cost a whole run.
    let page = run.options.report.as_ref().map(|path| {
        let file = File::options().append(true).create(true).open(path);
        file.with_context(|| format!("cannot write {}", path.display()))
    });
    let page = page.transpose()?;

    let mut deployment = tokio::select! {
        deployment = Deployment::open(&run, Variant::of(&run.options)) => deployment?,
        () = interrupted() => return Ok(INTERRUPTED.into()),
    };
    let mut report = Report::new(&run);
    let outcome = tokio::select! {
        outcome = scenario::play(&run, &mut deployment, &mut report) => Some(outcome),
        () = interrupted() => None,
    };
    run.progress.phase("cleaning up");
    let cleaned = tokio::select! {
        cleaned = deployment.clean_up() => cleaned,
        () = interrupted() => Err(anyhow::anyhow!("interrupted")),
    };
    run.progress.finish();
    if let Err(error) = cleaned {
        eprintln!("warning: the token and channels named {}* may remain: {error:#}", deployment.names.run);
    }
    drop(deployment);

    let Some(outcome) = outcome else { return Ok(INTERRUPTED.into()) };
    if let Err(error) = outcome {
        report.failure = Some(format!("{error:#}"));
        report.faults =
            error.downcast::<Misdelivery>().map(|misdelivery| misdelivery.faults).unwrap_or_default();
    }
    show(&report, &run.options, page)?;
    Ok(if report.failure.is_some() { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

fn show(report: &Report, options: &Options, page: Option<File>) -> Result<()> {
    if let Some(mut page) = page {
        page.set_len(0)?;
        page.write_all(report::html::render(report).as_bytes()).context("cannot write the report")?;
    }
    let text = if options.json {
        format!("{:#}", report::json::render(report))
    } else {
        report::table::render(report)
    };
    Ok(writeln!(io::stdout(), "{text}")?)
}
