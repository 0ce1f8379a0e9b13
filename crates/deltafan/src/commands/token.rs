//! `deltafan token`.

use std::collections::HashSet;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, ensure};
use deltafan_api::{
    BulkTokenRequest, MAX_BULK_TOKENS, RevokeRequest, TokenInfo, TokenList, TokenRequest, TokensQuery, Ttl,
};
use deltafan_core::{ChannelPattern, EdgeId, Labels, Presence, Role};

use super::paging::{self, Page};
use super::units::one_of;
use crate::context::Context;
use crate::failure::{NotConfirmed, WrongUsage};
use crate::terminal::progress::with_spinner;
use crate::terminal::table;
use crate::terminal::text::{count, notes, or_dash, timestamp};

const ROLES: &[&str] = &["admin", "publisher", "viewer", "relay", "edge", "enroll"];
/// This holds as many ids as one call takes, even if each is as long as an id can be.
const MAX_EDGES_FILE_BYTES: u64 = 32 << 20;

/// Create, list and revoke tokens
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  deltafan token create --role relay > relay.token
  deltafan token create --role publisher --name ci --channel 'waf*' --ttl 90d
  deltafan token create --role relay --name shop-lyon --channel 'shop.*' > relay.token
  deltafan token create --role edge --edge pump-7 --channel firmware --channel 'commands.{edge}'
  deltafan token create --role edge --edges-file ids.txt --channel 'device.{edge}' --ttl never > tokens.tsv
  deltafan token create --role edge --channel flags --presence ephemeral > pods.token
  deltafan token create --role enroll --channel 'site.{label.site}' --channel 'device.{edge}' > image.token
  deltafan token list --role edge
  deltafan token revoke --edge pump-7")]
pub(super) struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(Debug, clap::Subcommand)]
enum Action {
    /// Print a new token, which cannot be shown again.
    Create(CreateArgs),
    /// List the tokens that were issued
    List {
        /// List only tokens of this role.
        #[arg(long, value_parser = one_of::<Role>(ROLES))]
        role: Option<Role>,
        /// List only tokens that are bound to this edge id.
        #[arg(long, value_name = "ID")]
        edge: Option<EdgeId>,
        /// List at most this many tokens. [default: all]
        #[arg(long, value_name = "N", value_parser = paging::limit())]
        limit: Option<u32>,
    },
    /// Revoke a token and its renewals, also on live connections
    Revoke {
        /// Revoke the token with this id, as `token list` shows it.
        #[arg(required_unless_present = "edge")]
        id: Option<String>,
        /// Revoke every token that is bound to this edge id
        #[arg(long, value_name = "ID", conflicts_with_all = ["id", "force"])]
        edge: Option<EdgeId>,
        /// Revoke the id even if it is not listed, as after a restore.
        #[arg(long)]
        force: bool,
    },
}

#[derive(Debug, clap::Args)]
struct CreateArgs {
    /// Give the token this role, which decides what it may do.
    #[arg(long, value_parser = one_of::<Role>(ROLES))]
    role: Role,
    /// Say who or what the token is for. The history shows this as the author.
    #[arg(long)]
    name: Option<String>,
    /// Bind the token to this edge id. Without one, a fleet may share an edge token.
    #[arg(long, value_name = "ID")]
    edge: Option<EdgeId>,
    /// Make a token for each id in this file, or in standard input if it is `-`. Each is printed as a line of
    /// id, tab and token.
    #[arg(long, value_name = "FILE", conflicts_with = "edge")]
    edges_file: Option<PathBuf>,
    /// Let the token cover these channels. `*` matches any text, {edge} is the token's edge id, and
    /// {label.NAME} is one of its labels.
    #[arg(long = "channel", value_name = "PATTERN", required_if_eq_any([("role", "edge"), ("role", "enroll")]))]
    channels: Vec<ChannelPattern>,
    /// Give the edge a label that it cannot override. With `--role enroll`, `K='*'` lets each edge choose the
    /// value once.
    #[arg(long = "label", value_name = "K=V")]
    labels: Vec<String>,
    /// Say how the token's edges count while they are away. Servers are steady, devices that sleep are
    /// intermittent, and pods are ephemeral.
    #[arg(long, default_value = "steady", value_parser = one_of::<Presence>(&["steady", "intermittent", "ephemeral"]))]
    presence: Presence,
    /// With `--role enroll`, let this many edges enrol. [default: 100000]
    #[arg(long, value_name = "N")]
    max_uses: Option<u32>,
    /// Let the token expire after this long, or `never`. [default: 365d, and never for a relay]
    #[arg(long, value_name = "DURATION")]
    ttl: Option<Ttl>,
}

pub(super) async fn run(args: Args, context: &Context) -> Result<()> {
    match args.action {
        Action::Create(args) => create(args, context).await,
        Action::List { role, edge, limit } => {
            let publisher = context.publisher()?;
            let Page { rows: tokens, next } = paging::gather(limit, async |after, limit| {
                let page = publisher.tokens(&TokensQuery { role, edge: edge.clone(), after, limit }).await?;
                Ok(Page { rows: page.tokens, next: page.next })
            })
            .await?;
            let header = ["ID", "ROLE", "NAME", "EDGE", "CHANNELS", "ISSUED", "EXPIRES"];
            context.show(&TokenList { tokens, next }, |list| table(header, list.tokens.iter().map(row)))
        }
        Action::Revoke { edge: Some(edge), .. } => {
            let revoked = context.publisher()?.revoke_edge(&edge).await?;
            context.show_after_change(&revoked, |_| {
                format!("revoked {} of {edge}", count(revoked.tokens.len(), "token"))
            });
            Ok(())
        }
        Action::Revoke { id, force: true, .. } => {
            let id = id.unwrap_or_default();
            let request = RevokeRequest { ids: vec![id.clone()] };
            context.publisher()?.revoke_tokens(&request).await?;
            context.show_after_change(&request, |_| format!("revoked the token {id}"));
            Ok(())
        }
        Action::Revoke { id, .. } => {
            let revoked = context.publisher()?.revoke_token(&id.unwrap_or_default()).await?;
            context.show_after_change(&revoked, |token| {
                format!("revoked the {} token {}", token.role, token.id)
            });
            Ok(())
        }
    }
}

async fn create(args: CreateArgs, context: &Context) -> Result<()> {
    let CreateArgs { role, name, edge, edges_file, channels, labels, presence, max_uses, ttl } = args;
    let labels = labels.join(",").parse::<Labels>().map_err(|error| WrongUsage(error.to_string()))?;
    let request = TokenRequest { role, name, edge, channels, labels, presence, max_uses, ttl };
    let publisher = context.publisher()?;
    let printed = if let Some(path) = edges_file {
        let edges = read_edges(&path).with_context(|| format!("cannot use {}", path.display()))?;
        let doing = format!("making {}", count(edges.len(), "token"));
        let tokens =
            edges.into_iter().map(|edge| TokenRequest { edge: Some(edge), ..request.clone() }).collect();
        let issued = with_spinner(doing, publisher.create_tokens(&BulkTokenRequest { tokens })).await?;
        context.show(&issued, |issued| {
            let lines =
                issued.tokens.iter().map(|row| format!("{}\t{}", or_dash(row.edge.as_ref()), row.token));
            lines.collect::<Vec<_>>().join("\n")
        })
    } else {
        context.show(&publisher.create_token(&request).await?, |issued| issued.token.clone())
    };
    // A token cannot be shown again, so a failure to print it must fail the command.
    printed.context(NotConfirmed("the center issued what was asked for, and it is lost".into()))
}

fn read_edges(path: &Path) -> Result<Vec<EdgeId>> {
    let source: Box<dyn Read> =
        if path == "-" { Box::new(io::stdin()) } else { Box::new(std::fs::File::open(path)?) };
    let text = io::read_to_string(source.take(MAX_EDGES_FILE_BYTES))?;
    ensure!((text.len() as u64) < MAX_EDGES_FILE_BYTES, "it is too large to be a list of edge ids");
    let mut edges = Vec::new();
    let mut seen = HashSet::new();
    for (number, line) in (1..).zip(text.trim_start_matches('\u{feff}').lines().map(str::trim)) {
        if !line.is_empty() {
            ensure!(seen.insert(line), "line {number} repeats the id {line:?}");
            edges.push(line.parse().with_context(|| format!("line {number}"))?);
        }
    }
    let ids = edges.len();
    ensure!(
        (1..=MAX_BULK_TOKENS).contains(&ids),
        "it needs from 1 to {MAX_BULK_TOKENS} ids, one a line, not {ids}"
    );
    Ok(edges)
}

fn row(token: &TokenInfo) -> [String; 7] {
    let channels: Vec<String> = token.channels.iter().map(ToString::to_string).collect();
    let uses = token.uses.zip(token.max_uses).map(|(uses, most)| format!("used {uses} of {most} times"));
    let expires = match (token.revoked_at, token.expires_at) {
        (Some(_), _) => {
            token.successor.as_ref().map_or("revoked".to_owned(), |id| format!("replaced by {id}"))
        }
        (None, Some(time)) => timestamp(time),
        (None, None) => "never".to_owned(),
    };
    [
        token.id.clone(),
        notes([
            (true, token.role.as_str()),
            (token.presence != Presence::Steady, &token.presence.to_string()),
            (uses.is_some(), uses.as_deref().unwrap_or_default()),
        ]),
        or_dash(token.name.as_ref()),
        or_dash(token.edge.as_ref()),
        or_dash((!channels.is_empty()).then(|| channels.join(","))),
        timestamp(token.issued_at),
        expires,
    ]
}
