//! What `deltafan dev` prints once its fleet is up. Indented lines are commands, ready to paste.

use std::path::Path;

use anyhow::{Context as _, Result};

use super::seed::{BAD_WORD, FLAGS, GEOIP, PURGES, WAF};
use super::servers::Servers;
use crate::terminal::text::{count, shell_word};

pub(super) fn text(servers: &Servers, edges: u32, dir: &Path) -> Result<String> {
    let quoted = |path: &Path| shell_word(&path.to_string_lossy());
    let program = std::env::current_exe().context("cannot find this program's own path")?;
    let program_dir = quoted(program.parent().unwrap_or(&program));
    let center = servers.center_url();
    let token = &servers.admin_token;
    let relays = servers.relay_addresses();
    let relay_list: Vec<String> =
        relays.iter().map(|relay| format!("{} ({})", relay.url, relay.region)).collect();
    let relay_list = relay_list.join(", ");
    let relay = &relays[0].url;
    let edge_token_file = quoted(&servers.edge_token_file);
    let mirror = quoted(&dir.join(FLAGS));

    // With no edge, a wait or a rollout could only fail.
    let wait = if edges == 0 { "" } else { " --wait 100" };
    let rollout = if edges == 0 {
        String::new()
    } else {
        format!(
            "\nThe demo edges reject the word \"{BAD_WORD}\", so this stops at the canaries and rolls back:\n\n  \
             deltafan put {WAF} rules/new.conf {BAD_WORD} --rollout 'env=canary,50%,100%' --bake 2s\n"
        )
    };
    let edges = count(edges, "demo edge");
    Ok(format!(
        "\
Center:    {center}
Relays:    {relay_list}
Edges:     {edges}, on the channels {FLAGS}, {WAF}, {GEOIP} and {PURGES}
Dashboard: {center}/#token={token}

In another terminal, paste this first:

  export PATH={program_dir}:\"$PATH\"
  export DELTAFAN_URL={center}
  export DELTAFAN_TOKEN={token}

Then publish, and see who has applied what:

  deltafan put {FLAGS} checkout on{wait}
  deltafan send {PURGES} /images/hero.png{wait}
  deltafan history {WAF}
  deltafan status {GEOIP} --why
{rollout}
Add an edge of your own, which keeps a directory equal to a channel until you stop it:

  deltafan agent --relay {relay} --token-file {edge_token_file} --edge mine --channel {FLAGS} --dir {mirror}

The fleet is ready. Ctrl-C stops it and deletes its data."
    ))
}
