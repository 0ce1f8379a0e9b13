//! The command line, and the workload that it describes.

use std::path::PathBuf;
use std::time::Duration;

use bytesize::ByteSize;
use clap::error::ErrorKind;
use clap::{CommandFactory, Parser, ValueEnum, value_parser};
use reqwest::Url;
use serde::Serialize;

use crate::generator::orders::OnPoison;
use crate::mix::Mix;

const MAX_PAYLOAD: ByteSize = ByteSize::mib(8);
const EXAMPLES: &str = "\
Examples:
  deltafan-loadtest --edges 100000 --relays 24
  deltafan-loadtest --edges 15000 --relays 1 --one-core --peers --report report.html
  deltafan-loadtest --scenario bad-rollout --fault late-crash
  deltafan-loadtest --url https://center:7400 --token-file admin.token --relay https://relay-1:7410

Exit status: 0 every update arrived as it should (even if a target was missed), 1 the run failed,
2 wrong usage, 130 interrupted.";

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Scenario {
    /// One publish at a time, in rounds that alternate with the floor's
    Steady,
    /// Publishes at --rate, whether or not the edges keep up
    Burst,
    /// Relay memory per idle edge, before and after one large update
    Memory,
    /// A relay is killed, and its edges move to the others
    RelayKill,
    /// Under --regions: the center's bytes for a value of --size, and a regional relay is killed
    Tiers,
    /// The link on TCP, in rounds that alternate with those on QUIC
    Links,
    /// A tenth of the edges miss some versions, and catch up
    Offline,
    /// A tenth of the edges stop reading
    SlowReaders,
    /// The size and idle memory of the deltafan-agent beside this program, and its traffic while it is refused
    Agent,
    /// One channel per edge
    Devices,
    /// One key changed among 1,000 and among --keys, acked by the Rust client
    LargeChannel,
    /// A tenth of the edges, then all of them
    Scale,
    /// A 1%,10%,100% rollout of a value that every edge fails on
    BadRollout,
    /// Messages at --rate, of which no edge may skip one
    Messages,
    /// Waits, good rollouts and bad ones, while 5 % of the edges are replaced each second
    Churn,
    /// Messages at --rate through a real agent: their delay, and whether memory and disk level off
    Purges,
    /// Unchanged polls of a public snapshot, beside nginx answering 304
    Polls,
    /// Nacos clients on one relay, over gRPC and over HTTP; with --peers, beside r-nacos
    Nacos,
    /// Publish to ack on small channels, while all is quiet and beside each heavy call
    Bystander,
    /// The center alone, with --edges behind scripted relays, before and after kill -9
    Ledger,
    /// The center's CPU per version, in rounds that alternate with those of the build in --baseline
    Baseline,
    /// Bytes on each hop for an edit of a file, beside zstd, rsync and bsdiff, and its time to every edge
    Edit,
    /// A value of --size over each hop while it keeps breaking, and small updates beside large ones on a slow hop
    ThinLinks,
    /// The heap of each program while a directory of --size goes from deltafan push to an agent
    HugeChannel,
    /// The relay's heap while 60 edges catch up on a channel of --size
    ColdEdges,
    /// A backlog of --records goes from Kafka into a channel, as keys and as messages
    Kafka,
}

/// Loads deltafan with real edges on real sockets, checks every update, and compares with the floor.
#[derive(Parser)]
#[command(name = "deltafan-loadtest", version, after_help = EXAMPLES)]
pub(crate) struct Options {
    /// What to measure [default: steady; burst with --rate; baseline with --baseline; edit with --files]
    #[arg(long)]
    scenario: Option<Scenario>,
    /// Simulated edges, each with its own id and connection
    #[arg(long, default_value_t = 10_000, value_parser = value_parser!(u32).range(1..))]
    pub(crate) edges: u32,
    /// Relay processes to start
    #[arg(long, default_value_t = 2, value_parser = value_parser!(u32).range(1..=1000), conflicts_with = "url")]
    relays: u32,
    /// Regional relays to put between the center and the --relays [default: none; tiers 4]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=100), conflicts_with = "url")]
    regions: Option<u32>,
    /// Channels over which the edges are spread
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u32).range(1..))]
    channels: u32,
    /// Transports and their weights, such as ws=80,sse=10,poll=10
    #[arg(long, default_value_t = Mix::WEBSOCKET)]
    pub(crate) transports: Mix,
    /// Serve the edges over TLS
    #[arg(long, conflicts_with = "url")]
    pub(crate) tls: bool,
    /// Size of each value [default: 256; memory 1MiB, slow-readers 16KiB, messages and purges 64]
    #[arg(long, value_name = "BYTES")]
    payload: Option<ByteSize>,
    /// Versions to publish one at a time
    #[arg(long, default_value_t = 15, value_parser = value_parser!(u32).range(1..=10_000))]
    pub(crate) rounds: u32,
    /// Publishes a second, open loop [default: burst and purges 1000, messages 200, --no-batch 300]
    #[arg(long, value_parser = value_parser!(u32).range(1..=100_000))]
    rate: Option<u32>,
    /// How long to keep up the load [default: burst 30s, messages 60s, purges 5m, polls 20s, bystander 2s for each call]
    #[arg(long, value_parser = humantime::parse_duration)]
    duration: Option<Duration>,
    /// Records in the backlog of kafka
    #[arg(long, default_value_t = 400_000, value_parser = value_parser!(u32).range(1..))]
    pub(crate) records: u32,
    /// How the edges fail in bad-rollout
    #[arg(long, default_value = "reject")]
    fault: OnPoison,
    /// The percentage of a wave that must ack in bad-rollout and churn
    #[arg(long, default_value_t = 95, value_parser = value_parser!(u8).range(1..=100))]
    pub(crate) gate: u8,
    /// How long each wave bakes in bad-rollout and churn
    #[arg(long, default_value = "2s", value_parser = humantime::parse_duration)]
    pub(crate) bake: Duration,
    /// Of the edges that leave in churn, the percentage that say no goodbye
    #[arg(long, default_value_t = 5, value_name = "PCT", value_parser = value_parser!(u8).range(..=100))]
    pub(crate) vanish: u8,
    /// The center's flag of this name [default: the center's own]
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration, conflicts_with = "url")]
    pub(crate) forget_ephemeral_after: Option<Duration>,
    /// The agent's --exec-batch in purges
    #[arg(long, default_value_t = 1000, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    exec_batch: u32,
    /// In purges, run the agent's command once for each message
    #[arg(long, conflicts_with = "exec_batch")]
    no_batch: bool,
    /// Keys in the larger channel of large-channel
    #[arg(long, default_value_t = 1_000_000, value_parser = value_parser!(u32).range(1..=1_000_000))]
    pub(crate) keys: u32,
    /// A file before and after an edit, each of up to 64 MiB
    #[arg(long, num_args = 2, value_names = ["OLD", "NEW"], action = clap::ArgAction::Set, conflicts_with = "url")]
    pub(crate) files: Vec<PathBuf>,
    /// How much large content [default: thin-links 40MB, huge-channel 10GiB, cold-edges 100MiB, tiers 10MB]
    #[arg(long, value_name = "BYTES")]
    size: Option<ByteSize>,
    /// Count edges as lost when none of them has advanced for this long
    #[arg(long, default_value = "60s", value_parser = humantime::parse_duration)]
    pub(crate) timeout: Duration,
    /// The relays' --heartbeat [default: steady, baseline, links and edit 1h, otherwise the relay's own]
    #[arg(long, value_parser = humantime::parse_duration, conflicts_with = "url")]
    heartbeat: Option<Duration>,

    /// Give the relays, the floor and the peers one core, and keep all else off it
    #[arg(long, conflicts_with = "url", help_heading = "Comparison")]
    one_core: bool,
    /// Also measure nats-server, nginx with Nchan, and Bun, where they are on PATH; in nacos, rnacos
    #[arg(long, conflicts_with_all = ["url", "tls"], help_heading = "Comparison")]
    pub(crate) peers: bool,
    /// Connect the floor's edges only once deltafan's have gone, which halves the memory needed
    #[arg(long, conflicts_with = "url", help_heading = "Comparison")]
    pub(crate) floor_after: bool,
    /// A directory with the deltafan-center and deltafan-relay of another build
    #[arg(long, value_name = "DIR", conflicts_with = "url", help_heading = "Comparison")]
    pub(crate) baseline: Option<PathBuf>,
    /// Generator processes [default: as many as the open-file limit needs, up to half the cores if more]
    #[arg(long, value_parser = value_parser!(u32).range(1..=1000), help_heading = "Comparison")]
    pub(crate) generators: Option<u32>,

    /// The center's API; without this, a center and relays are started here
    #[arg(long, requires_all = ["token_file", "relay_urls"], help_heading = "An existing deployment")]
    pub(crate) url: Option<Url>,
    /// An admin token, to make an edge token and to delete the run's channels afterwards
    #[arg(long, value_name = "FILE", requires = "url", help_heading = "An existing deployment")]
    pub(crate) token_file: Option<PathBuf>,
    /// A relay's base address; repeat for each
    #[arg(long = "relay", value_name = "URL", requires = "url", help_heading = "An existing deployment")]
    pub(crate) relay_urls: Vec<Url>,
    /// Trust these certificates instead of the system's
    #[arg(long, value_name = "FILE", requires = "url", help_heading = "An existing deployment")]
    pub(crate) ca_file: Option<PathBuf>,

    /// Print the results as JSON
    #[arg(long, help_heading = "Results")]
    pub(crate) json: bool,
    /// Also write the results as one HTML page
    #[arg(long, value_name = "FILE", help_heading = "Results")]
    pub(crate) report: Option<PathBuf>,
}

impl Options {
    /// Exits with a usage error if the flags do not make a run.
    pub(crate) fn from_command_line() -> Self {
        let options = Self::parse();
        if let Some(conflict) = options.conflict() {
            Self::command().error(ErrorKind::ArgumentConflict, conflict).exit();
        }
        options
    }

    fn conflict(&self) -> Option<&'static str> {
        use Scenario::{BadRollout, Baseline, Burst, Bystander, Devices, Edit, LargeChannel, Ledger, Memory};
        use Scenario::{Churn, Messages, Offline, Polls, Purges, RelayKill, Scale, SlowReaders, Steady};
        use Scenario::{Kafka, Links, Tiers};
        let is = |scenarios: &[Scenario]| scenarios.contains(&self.scenario());
        let rules = [
            (self.channels > self.edges, "--channels cannot exceed --edges"),
            (
                self.channels > 1
                    && (self.has_size()
                        || is(&[
                            Devices,
                            Edit,
                            LargeChannel,
                            Scale,
                            BadRollout,
                            Messages,
                            Polls,
                            Bystander,
                            Ledger,
                            Churn,
                            Purges,
                            Tiers,
                            Kafka,
                        ])),
                "this scenario chooses its own channels; leave out --channels",
            ),
            (
                self.rate.is_some() && !is(&[Burst, Messages, Purges]),
                "--rate is for the scenarios burst, messages and purges",
            ),
            (
                self.duration.is_some() && !is(&[Burst, Messages, Purges, Polls, Bystander]),
                "--duration is for the scenarios burst, messages, purges, polls and bystander; the others take --rounds",
            ),
            (
                !(100..=86_400_000).contains(&self.duration().as_millis()),
                "--duration must be from 100ms to 24h",
            ),
            (
                self.timeout.is_zero() || self.timeout.as_secs() > 86_400,
                "--timeout must be above 0s and at most 24h",
            ),
            (
                !(16..=MAX_PAYLOAD.0 as usize).contains(&self.payload_bytes()),
                "--payload must be from 16 to 8MiB",
            ),
            (!(1..=3600).contains(&self.bake.as_secs()), "--bake must be from 1s to 1h"),
            (
                self.forget_ephemeral_after.is_some_and(|after| after.as_secs() > 3600),
                "--forget-ephemeral-after must be at most 1h",
            ),
            (self.no_batch && !is(&[Purges]), "--no-batch is for the scenario purges"),
            (is(&[Churn]) && !self.transports.is_websocket_only(), "churn is measured on WebSocket alone"),
            (self.peers && !is(&[Steady, Scenario::Nacos]), "--peers is for the scenarios steady and nacos"),
            (
                is(&[Scenario::Nacos])
                    && (self.url.is_some()
                        || self.tls
                        || self.channels > 1
                        || !self.transports.is_websocket_only()),
                "the scenario nacos takes no --url, --tls, --channels or --transports",
            ),
            (self.peers && !self.transports.is_websocket_only(), "the peers are measured on WebSocket alone"),
            (self.floor_after && !is(&[Steady]), "--floor-after is for the scenario steady"),
            (
                self.baseline.is_some() != is(&[Baseline]),
                "--baseline DIR and the scenario baseline go together",
            ),
            (self.files.is_empty() == is(&[Edit]), "--files OLD NEW and the scenario edit go together"),
            (
                self.size.is_some() && !self.has_size() && !is(&[Tiers]),
                "--size is for the scenarios thin-links, huge-channel, cold-edges and tiers",
            ),
            (
                self.regions.is_some()
                    && (self.has_size() || is(&[Baseline, Edit, Ledger, Bystander, Polls])),
                "this scenario is measured without --regions",
            ),
            (self.regions() > self.relays(), "--regions cannot exceed --relays"),
            (
                is(&[Tiers]) && (self.regions() < 2 || self.edges < self.relays),
                "the scenario tiers needs --regions 2 or more, and an edge for each relay",
            ),
            (!(1 << 20..=20 << 30).contains(&self.size_bytes()), "--size must be from 1MiB to 20GiB"),
            (
                self.tls && (is(&[Polls, Purges, Kafka]) || self.has_size()),
                "this scenario is measured without TLS",
            ),
            (
                self.url.is_some()
                    && (is(&[
                        Memory, RelayKill, Polls, Bystander, Ledger, Churn, Purges, Tiers, Links, Kafka,
                    ]) || self.has_size()),
                "this scenario needs relays of its own; leave out --url",
            ),
            (is(&[Scenario::Agent]) && !self.tls, "the scenario agent is measured over TLS; add --tls"),
            (is(&[RelayKill]) && self.relays < 2, "the scenario relay-kill needs --relays 2 or more"),
            (
                is(&[Scale, Offline, SlowReaders, Bystander, Ledger]) && self.edges / 10 < self.relays(),
                "this scenario needs at least ten edges for each relay",
            ),
        ];
        rules.into_iter().find_map(|(broken, rule)| broken.then_some(rule))
    }

    pub(crate) fn scenario(&self) -> Scenario {
        let implied =
            self.baseline.as_ref().map(|_| Scenario::Baseline).or(self.rate.map(|_| Scenario::Burst));
        self.scenario.or(implied).or(self.files.first().map(|_| Scenario::Edit)).unwrap_or(Scenario::Steady)
    }

    pub(crate) fn relays(&self) -> u32 {
        match self.scenario() {
            _ if self.url.is_some() => self.relay_urls.len() as u32,
            Scenario::Polls | Scenario::LargeChannel | Scenario::Edit | Scenario::Purges => 1,
            Scenario::Agent | Scenario::Nacos | Scenario::Kafka => 1,
            _ if self.has_size() => 1,
            _ => self.relays,
        }
    }

    pub(crate) fn regions(&self) -> u32 {
        self.regions.unwrap_or(if self.scenario() == Scenario::Tiers { self.relays.min(4) } else { 0 })
    }

    /// Whether the scenario is about large content, and has edges of its own.
    fn has_size(&self) -> bool {
        matches!(self.scenario(), Scenario::ThinLinks | Scenario::HugeChannel | Scenario::ColdEdges)
    }

    pub(crate) fn size_bytes(&self) -> u64 {
        let default = match self.scenario() {
            Scenario::HugeChannel => ByteSize::gib(10),
            Scenario::ColdEdges => ByteSize::mib(100),
            Scenario::Tiers => ByteSize::mb(10),
            _ => ByteSize::mb(40),
        };
        self.size.unwrap_or(default).0
    }

    pub(crate) fn has_scripted_fleet(&self) -> bool {
        self.scenario() == Scenario::Ledger
    }

    pub(crate) fn real_relays(&self) -> u32 {
        if self.has_scripted_fleet() || self.scenario() == Scenario::Nacos { 0 } else { self.relays() }
    }

    /// A fleet that waits for its turn would otherwise be pinged, on the cores of the round being timed.
    pub(crate) fn heartbeat(&self) -> Option<Duration> {
        let takes_turns = matches!(
            self.scenario(),
            Scenario::Steady | Scenario::Baseline | Scenario::Links | Scenario::Edit
        );
        self.heartbeat.or(takes_turns.then_some(Duration::from_secs(3600)))
    }

    pub(crate) fn fault(&self) -> OnPoison {
        if self.scenario() == Scenario::Bystander { OnPoison::RejectUniquely } else { self.fault }
    }

    /// How many edges the generators play.
    pub(crate) fn simulated_edges(&self) -> u32 {
        if self.has_size()
            || self.scenario() == Scenario::Agent
            || matches!(
                self.scenario(),
                Scenario::Polls
                    | Scenario::LargeChannel
                    | Scenario::Ledger
                    | Scenario::Purges
                    | Scenario::Kafka
            )
        {
            0
        } else {
            self.edges
        }
    }

    pub(crate) fn channels(&self) -> u32 {
        match self.scenario() {
            Scenario::Devices => self.edges,
            Scenario::LargeChannel => 2,
            _ => self.channels,
        }
    }

    pub(crate) fn one_core(&self) -> bool {
        self.one_core || self.scenario() == Scenario::Polls
    }

    pub(crate) fn payload_bytes(&self) -> usize {
        let default = match self.scenario() {
            Scenario::Memory => 1 << 20,
            Scenario::SlowReaders => 16 << 10,
            Scenario::Messages | Scenario::Purges => 64,
            _ => 256,
        };
        self.payload.map_or(default, |size| size.0 as usize)
    }

    pub(crate) fn rate(&self) -> u32 {
        self.rate.unwrap_or(match self.scenario() {
            Scenario::Messages => 200,
            _ if self.no_batch => 300,
            _ => 1000,
        })
    }

    pub(crate) fn exec_batch(&self) -> Option<u32> {
        (!self.no_batch).then_some(self.exec_batch)
    }

    pub(crate) fn duration(&self) -> Duration {
        self.duration.unwrap_or(Duration::from_secs(match self.scenario() {
            Scenario::Messages => 60,
            Scenario::Purges => 300,
            Scenario::Polls => 20,
            Scenario::Bystander => 2,
            _ => 30,
        }))
    }
}
