//! Nacos clients that listen to one configuration, over gRPC and then over HTTP, on a relay and on r-nacos.

mod clients;

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Result, ensure};
use deltafan_api::{IssuedToken, TokenRequest};
use deltafan_core::{ChannelName, Role};
use reqwest::{Client, Method};

use self::clients::{Clients, DATA_ID, Protocol, Target};
use crate::clock::Moment;
use crate::deployment::Deployment;
use crate::deployment::local::{Variant, announced, await_success, spawn_relay};
use crate::process::usage::{total_cpu, total_resident_kib};
use crate::process::{Process, Program};
use crate::reference::server::{find_program, output_of, unused_addresses};
use crate::report::{Bound, Report};
use crate::run::Run;

const PEER: &str = "rnacos";
/// What a server does after the last client has a change, such as counting it, belongs to that change.
const AFTERMATH: Duration = Duration::from_millis(300);

/// The medians over the rounds, and the memory after the last.
struct Cost {
    delivery_ms: f64,
    cpu_ms: f64,
    resident_mib: f64,
}

pub(super) async fn nacos(run: &Run, deployment: &mut Deployment, report: &mut Report) -> Result<()> {
    if run.options.peers {
        report.note(output_of(PEER, "--version")?);
    }
    report.note("deltafan's CPU and memory are those of the relay and the center together.");
    for (number, (protocol, name)) in
        [(Protocol::Grpc, "grpc"), (Protocol::Http, "http")].into_iter().enumerate()
    {
        let ours = on_relay(run, deployment, (protocol, name), number as u32).await?;
        let theirs = if run.options.peers {
            Some(on_peer(run, &deployment.http, protocol, name).await?)
        } else {
            None
        };
        let figures = |cost: &Cost| [cost.delivery_ms, cost.cpu_ms, cost.resident_mib];
        let kinds = [
            ("delivery_ms", "publish to every client", "ms"),
            ("cpu_ms", "server CPU for each change", "ms"),
            ("resident_mib", "server memory", "MiB"),
        ];
        for (place, (key, label, unit)) in kinds.into_iter().enumerate() {
            let own = figures(&ours)[place];
            report.add(&format!("{name}.{key}"), &format!("{name}: {label}"), own, unit);
            let Some(other) = theirs.as_ref().map(|theirs| figures(theirs)[place]) else { continue };
            report.add(&format!("{name}.rnacos_{key}"), "  r-nacos", other, unit);
            if key != "delivery_ms" {
                let ratio = report.add(&format!("{name}.{key}_over_rnacos"), "  ÷ r-nacos", own / other, "×");
                ratio.target(Bound::Below(1.0), "10,000 clients");
            }
        }
    }
    Ok(())
}

async fn on_relay(
    run: &Run,
    deployment: &mut Deployment,
    (protocol, group): (Protocol, &'static str),
    number: u32,
) -> Result<Cost> {
    let (center, http, names) =
        (deployment.center.clone(), deployment.http.clone(), deployment.names.clone());
    let (servers, channel) = (deployment.own_servers()?, format!("nacos.public.{group}"));
    let flags = vec!["--nacos=127.0.0.1:0".into()];
    let mut relay = spawn_relay(run, &names, number, (servers.link_address, flags), Variant::default())?;
    let line = relay.read_line().await?;
    await_success(run, &http, &format!("http://{}/readyz", announced(&line, "http")?), &mut relay).await?;
    let request = TokenRequest { channels: vec![channel.parse()?], ..TokenRequest::new(Role::Edge) };
    let token: IssuedToken = center.call(Method::POST, "tokens", &request).await?;
    let (http, channel): (SocketAddr, ChannelName) = (announced(&line, "nacos")?, channel.parse()?);
    let grpc = SocketAddr::new(http.ip(), http.port() + 1000);

    let publish = async |value: String| center.put(&channel, DATA_ID, value).await.map(drop);
    let is_counted = async || {
        let status: deltafan_api::Status = center.get(&format!("channels/{channel}/status")).await?;
        Ok(status.counts.received == u64::from(run.options.edges))
    };
    let target = Target { protocol, http, grpc, group, password: Some(token.token) };
    measure(run, "deltafan", target, &mut [&mut relay, &mut servers.center], publish, is_counted).await
}

async fn on_peer(run: &Run, client: &Client, protocol: Protocol, group: &'static str) -> Result<Cost> {
    let (name, directory, cores) = (format!("{PEER}-{group}"), run.directory.path(), &run.placement.measured);
    let ([http, grpc], file) = (unused_addresses()?, directory.join(format!("{name}.env")));
    // Reading the metadata of its naming service races with its first election, which then panics.
    let settings = format!(
        "RNACOS_SDK_HOST=127.0.0.1\nRNACOS_HTTP_PORT={}\nRNACOS_GRPC_PORT={}\nRNACOS_HTTP_CONSOLE_PORT=0\n\
         RNACOS_HTTP_WORKERS={}\nRNACOS_DATA_DIR={}\nRUST_LOG=error\n\
         RNACOS_NAMING_INSTANCE_METADATA_PERSISTENCE_ENABLE=false\n",
        http.port(),
        grpc.port(),
        cores.len(),
        directory.join(&name).display()
    );
    std::fs::write(&file, settings)?;
    let arguments = ["--env-file".into(), file.display().to_string()];
    let mut peer =
        Process::spawn(name, Program::Installed(&find_program(PEER)?), &arguments, cores, directory)?;
    await_success(run, client, &format!("http://{http}/health"), &mut peer).await?;

    let url = format!("http://{http}/nacos/v1/cs/configs?dataId={DATA_ID}&group={group}");
    let publish = async |value: String| -> Result<()> {
        let request = client.post(&url).header("content-type", "application/x-www-form-urlencoded");
        request.body(format!("content={value}")).send().await?.error_for_status()?;
        Ok(())
    };
    // A start that has failed may still confirm writes, without keeping them.
    let deadline = Moment::now().after(run.options.timeout);
    while publish("ready".into()).await.is_err() || client.get(&url).send().await?.text().await? != "ready" {
        ensure!(Moment::now() < deadline, "r-nacos keeps no write; run this again");
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    let target = Target { protocol, http, grpc, group, password: None };
    measure(run, "r-nacos", target, &mut [&mut peer], publish, async || Ok(true)).await
}

/// Round 0 connects the clients, and is not measured.
async fn measure(
    run: &Run,
    server: &str,
    target: Target,
    processes: &mut [&mut Process],
    publish: impl AsyncFn(String) -> Result<()>,
    is_counted: impl AsyncFn() -> Result<bool>,
) -> Result<Cost> {
    let (options, group) = (&run.options, target.group);
    let mut clients = Clients::new(target, options.payload_bytes(), options.timeout);
    let (mut deliveries, mut cpus) = (Vec::new(), Vec::new());
    for round in 0..=options.rounds {
        run.progress.phase(format!("{server}, {group}: round {round} of {}", options.rounds));
        let (cpu_before, started) = (total_cpu(processes.iter_mut().map(|it| &mut **it))?, Moment::now());
        publish(clients::value(round, options.payload_bytes())).await?;
        if round == 0 {
            clients.connect(options.edges).await?;
        }
        clients.all_have(round).await?;
        let delivered = Moment::now();
        tokio::time::sleep(AFTERMATH).await;
        while !is_counted().await? {
            ensure!(Moment::now() - delivered < options.timeout, "the center has not counted every client");
            tokio::time::sleep(AFTERMATH).await;
        }
        if round > 0 {
            deliveries.push(delivered - started);
            cpus.push(total_cpu(processes.iter_mut().map(|it| &mut **it))? - cpu_before);
        }
    }
    let resident_mib = total_resident_kib(processes.iter().map(|it| &**it))? / 1024.0;
    clients.stop().await;
    let [delivery_ms, cpu_ms] = [deliveries, cpus].map(|mut times| {
        times.sort();
        times[times.len() / 2].as_secs_f64() * 1000.0
    });
    Ok(Cost { delivery_ms, cpu_ms, resident_mib })
}
