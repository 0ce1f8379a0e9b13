//! Whether this machine can hold a run, found out before anything starts.

use std::fs;

use anyhow::{Context, Result, ensure};

use crate::options::{Options, Scenario};
use crate::process::{launch, placement, usage};

/// Files that a process needs besides its edges' sockets, and room for an uneven spread of those.
const SPARE_FILES: u64 = 500;
/// Both ends of a connection: the kernel's share and the processes'.
const KIB_PER_CONNECTION: u64 = 12;
const KIB_PER_TLS_CONNECTION: u64 = 40;
/// In the center, and on the links while every relay announces its edges at once.
const KIB_PER_SCRIPTED_EDGE: u64 = 1;
/// For all three peers together.
const PEERS_KIB_PER_EDGE: u64 = 70;
/// Fewer edges than this do not earn a generator of their own.
const EDGES_PER_EXTRA_GENERATOR: u64 = 5000;

/// Says what to raise if the run cannot fit; otherwise returns the number of generators for a fleet.
pub(crate) fn check(options: &Options) -> Result<u32> {
    let edges = u64::from(options.simulated_edges());
    // An edge that has said goodbye keeps its socket for a second.
    let leaving = if options.scenario() == Scenario::Churn { edges / 20 } else { 0 };
    let sockets = options.transports.sockets_for(edges) + leaving;
    let open_files = launch::raise_open_files()?;
    ensure!(
        open_files >= 2 * SPARE_FILES,
        "the open-file limit is {open_files}: raise `ulimit -Hn` to {} or more",
        2 * SPARE_FILES
    );
    // A relay keeps a fiftieth of its connections from any one token, and the edges here share one.
    let sockets_per_process = open_files - SPARE_FILES.max(open_files / 40);

    let relays_left = u64::from(options.relays()) - u64::from(options.scenario() == Scenario::RelayKill);
    let per_relay = sockets.div_ceil(relays_left);
    ensure!(
        options.url.is_some() || per_relay <= sockets_per_process,
        "a relay would hold {per_relay} sockets, and the open-file limit is {open_files}: raise `ulimit -Hn` to \
         {}, or use --relays {}",
        per_relay + SPARE_FILES.max(per_relay / 38),
        sockets.div_ceil(sockets_per_process) + u64::from(options.relays()) - relays_left
    );
    let ports = source_ports()?;
    // On loopback, the generators have thousands of source addresses.
    ensure!(
        options.url.is_none() || per_relay <= ports,
        "one relay address would take {per_relay} connections, and there are {ports} source ports: widen \
         `sysctl net.ipv4.ip_local_port_range`, or use more relays"
    );

    let has_two_fleets = options.url.is_none()
        && !options.floor_after
        && matches!(options.scenario(), Scenario::Steady | Scenario::Baseline | Scenario::Links);
    let connections = sockets * (1 + u64::from(has_two_fleets));
    let scripted_edges = if options.has_scripted_fleet() { u64::from(options.edges) } else { 0 };
    let connection_kib = if options.tls { KIB_PER_TLS_CONNECTION } else { KIB_PER_CONNECTION };
    let peers_kib = u64::from(options.peers) * edges * PEERS_KIB_PER_EDGE;
    let needed_mib =
        (connections * connection_kib + peers_kib + scripted_edges * KIB_PER_SCRIPTED_EDGE) / 1024;
    let remedy =
        if has_two_fleets && options.scenario() == Scenario::Steady { ", or --floor-after" } else { "" };
    let available_mib = usage::proc_number("/proc/meminfo", "MemAvailable:")? as u64 / 1024;
    ensure!(
        needed_mib <= available_mib,
        "the edges need about {needed_mib} MiB, and {available_mib} MiB are available: use fewer --edges{remedy}"
    );
    let (files, file_max) =
        (2 * (connections + 3 * u64::from(options.peers) * edges), sysctl("fs/file-max")?[0]);
    ensure!(files <= file_max, "the run opens {files} sockets: raise `sysctl fs.file-max` from {file_max}");

    let needed = sockets.div_ceil(sockets_per_process).max(1);
    let useful = (placement::allowed_cores()?.len() as u64 / 2).min(edges / EDGES_PER_EXTRA_GENERATOR);
    let generators = options.generators.map_or(needed.max(useful), u64::from);
    ensure!(
        generators >= needed,
        "{sockets} sockets do not fit in {generators} generators at an open-file limit of {open_files}: use \
         --generators {needed}, or raise `ulimit -Hn`"
    );
    Ok(generators as u32)
}

fn source_ports() -> Result<u64> {
    let range = sysctl("net/ipv4/ip_local_port_range")?;
    Ok(range[range.len() - 1] + 1 - range[0])
}

/// One or more numbers.
fn sysctl(name: &str) -> Result<Vec<u64>> {
    let text =
        fs::read_to_string(format!("/proc/sys/{name}")).with_context(|| format!("cannot read {name}"))?;
    text.trim().split('\t').map(|number| Ok(number.parse()?)).collect()
}
