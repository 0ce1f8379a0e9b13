//! deltafan with a fleet attached: the thing that each scenario drives.

use std::time::Duration;

use anyhow::Result;
use deltafan_core::Version;

use crate::clock::Moment;
use crate::deployment::Deployment;
use crate::deployment::local::Servers;
use crate::feed::{Feed, Kind};
use crate::fleet::Fleet;
use crate::generator::orders::{Assignment, Dialect, Names, Observations};
use crate::options::Scenario;
use crate::rounds::{Contender, RoundCpu};
use crate::run::Run;

/// Lets edges that are lost be reported as such, before the center's count gives up on them.
const CENTER_GRACE: Duration = Duration::from_secs(5);
const FIRST_PAYLOAD_BYTES: usize = 256;

pub(crate) struct Product<'a> {
    pub(crate) deployment: &'a mut Deployment,
    pub(crate) feed: Feed,
    pub(crate) fleet: Fleet,
}

impl<'a> Product<'a> {
    /// Publishes a first version, connects the edges, and returns when the center has all their acks.
    pub(crate) async fn connect(run: &Run, deployment: &'a mut Deployment) -> Result<Self> {
        let names = deployment.names.clone();
        Self::connect_as(run, deployment, names, run.options.edges).await
    }

    pub(crate) async fn connect_as(
        run: &Run,
        deployment: &'a mut Deployment,
        names: Names,
        edges: u32,
    ) -> Result<Self> {
        let (options, center) = (&run.options, deployment.center.clone());
        let kind = if options.scenario() == Scenario::Messages { Kind::Messages } else { Kind::State };
        let mut feed =
            Feed::new(center, names.clone(), kind, options.payload_bytes().min(FIRST_PAYLOAD_BYTES));
        if names.channels > 1 {
            run.progress.phase(format!("creating {} channels", names.channels));
        }
        let version = feed.publish().await?;
        feed.payload_bytes = options.payload_bytes();
        let assignment = Assignment {
            edges: 0..edges,
            names,
            servers: deployment.relays.clone(),
            dialect: Dialect::Relay,
            mix: options.transports,
            token: deployment.edge_token.token.clone(),
            update_key: deployment.update_key,
            ca_file: deployment.ca_file.clone(),
            on_poison: options.fault(),
            narrow_tenth: options.scenario() == Scenario::SlowReaders,
            takes_packs: options.scenario() == Scenario::Edit,
        };
        let mut product =
            Self { deployment, feed, fleet: Fleet::connect(run, "deltafan", assignment).await? };
        product.fleet.reach(run, version).await?;
        product.converge(run, version).await?;
        product.collect().await?;
        Ok(product)
    }

    /// When the center had counted every edge's ack of `version`.
    pub(crate) async fn converge(&mut self, run: &Run, version: Version) -> Result<Moment> {
        let names = self.fleet.names.clone();
        let counted = self.deployment.center.await_acks(
            &names,
            version,
            self.fleet.edges,
            run.options.timeout + CENTER_GRACE,
        );
        if names.channels == 1 {
            return Ok(tokio::try_join!(counted, self.fleet.reach(run, version))?.0);
        }
        // The center cannot hold a wait on many channels, and to poll it from the start would load it.
        self.fleet.reach(run, version).await?;
        counted.await
    }
}

impl Contender for Product<'_> {
    async fn round(&mut self, run: &Run) -> Result<Duration> {
        let started_at = Moment::now();
        let version = self.feed.publish().await?;
        Ok(self.converge(run, version).await? - started_at)
    }

    async fn collect(&mut self) -> Result<Observations> {
        self.fleet.collect(self.feed.position()).await
    }

    fn cpu(&mut self) -> Result<RoundCpu> {
        let servers = self.deployment.servers.as_mut().map(Servers::relay_cpu);
        Ok(RoundCpu { servers: servers.transpose()?.unwrap_or_default(), generators: self.fleet.cpu()? })
    }
}
