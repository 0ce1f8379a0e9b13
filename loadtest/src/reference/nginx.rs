//! nginx in its two parts: a peer with Nchan, and a static server that answers 304.

use std::fs;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::server::{find_program, output_of, unused_addresses};
use crate::process::{Process, Program};
use crate::run::Run;

const SPARE_CONNECTIONS: u32 = 400;

pub(crate) fn version() -> Result<String> {
    output_of("nginx", "-v")
}

pub(super) fn nchan_module() -> Result<PathBuf> {
    let build = output_of("nginx", "-V")?;
    let directory = build.split_whitespace().find_map(|flag| flag.strip_prefix("--modules-path="));
    let module = Path::new(directory.context("nginx has no modules directory")?).join("ngx_nchan_module.so");
    ensure!(module.is_file(), "{} is missing (Debian: libnginx-mod-nchan)", module.display());
    Ok(module)
}

pub(super) fn start_nchan(run: &Run, name: &str, address: SocketAddr, edges: u32) -> Result<Process> {
    let module = format!("load_module {};", nchan_module()?.display());
    start(run, name, address, edges, &module, &[("locations.conf", include_bytes!("nchan.conf"))])
}

/// Serves `body` at `/snapshot`.
pub(crate) fn start_static(run: &Run, body: &[u8]) -> Result<(Process, SocketAddr)> {
    let [address] = unused_addresses()?;
    let files = [("locations.conf", &include_bytes!("static.conf")[..]), ("snapshot", body)];
    Ok((start(run, "nginx", address, 0, "", &files)?, address))
}

fn start(
    run: &Run,
    name: &str,
    address: SocketAddr,
    edges: u32,
    module: &str,
    files: &[(&str, &[u8])],
) -> Result<Process> {
    let prefix = run.directory.path().join(name);
    fs::create_dir(&prefix)?;
    let config = include_str!("nginx.conf")
        .replace("@MODULE@", module)
        .replace("@CONNECTIONS@", &(edges + edges / 8 + SPARE_CONNECTIONS).to_string())
        .replace("@EDGE_PORT@", &address.port().to_string());
    fs::write(prefix.join("nginx.conf"), config)?;
    files.iter().try_for_each(|(file, bytes)| fs::write(prefix.join(file), bytes))?;
    let arguments = ["-p".into(), prefix.display().to_string(), "-c".into(), "nginx.conf".into()];
    let nginx = find_program("nginx")?;
    Process::spawn(
        name.into(),
        Program::Installed(&nginx),
        &arguments,
        &run.placement.measured,
        run.directory.path(),
    )
}
