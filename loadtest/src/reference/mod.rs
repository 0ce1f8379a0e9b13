//! What deltafan is compared with: the floor and the peers, each with a fleet of its own.
//!
//! Each has as many processes as there are relays, and carries updates that are signed here and have the
//! product's form and size, so the generators do the same work for all.

pub(crate) mod nginx;
pub(crate) mod server;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use deltafan_core::protocol::Update;
use deltafan_core::{Change, Content, Position, SigningKey, Version};
use futures_util::future::try_join_all;

pub(crate) use self::server::Kind;
use self::server::Server;
use crate::clock::Moment;
use crate::deployment::Deployment;
use crate::feed::{KEY, random_value};
use crate::fleet::Fleet;
use crate::generator::orders::{Assignment, Names, Observations};
use crate::process::usage::{total_cpu, total_resident_kib};
use crate::rounds::{Contender, RoundCpu};
use crate::run::Run;

/// Servers that listen and have no edges yet.
pub(crate) struct Listening {
    kind: Kind,
    servers: Vec<Server>,
    token: String,
    ca_file: Option<PathBuf>,
}

pub(crate) struct Reference {
    pub(crate) kind: Kind,
    fleet: Fleet,
    pub(crate) kib_per_edge: f64,
    servers: Vec<Server>,
    key: SigningKey,
    position: Position,
}

impl Listening {
    pub(crate) async fn start(run: &Run, deployment: &Deployment, kind: Kind) -> Result<Self> {
        let (edges, count) = (run.options.edges, run.options.relays().min(run.options.edges));
        let mut servers = Vec::new();
        for number in 0..count {
            let own_edges = edges / count + u32::from(number < edges % count);
            servers.push(Server::start(run, &deployment.http, kind, number, own_edges).await?);
        }
        Ok(Self {
            kind,
            servers,
            token: deployment.edge_token.token.clone(),
            ca_file: deployment.ca_file.clone(),
        })
    }

    /// Connects the edges and gives them a first version.
    pub(crate) async fn connect(self, run: &Run) -> Result<Reference> {
        let Self { kind, servers, token, ca_file } = self;
        let resident_kib =
            |servers: &[Server]| total_resident_kib(servers.iter().map(|server| &server.process));
        let empty_kib = resident_kib(&servers)?;
        let key = SigningKey::from_seed(&std::array::from_fn(|_| fastrand::u8(..)));
        let assignment = Assignment {
            edges: 0..run.options.edges,
            names: Names::random(1),
            servers: servers.iter().map(|server| server.endpoint.clone()).collect(),
            dialect: kind.dialect(),
            mix: run.options.transports,
            token,
            update_key: key.update_key(),
            ca_file,
            on_poison: run.options.fault(),
            narrow_tenth: false,
            takes_packs: false,
        };
        let fleet = Fleet::connect(run, kind.name(), assignment).await?;
        let mut reference =
            Reference { kind, fleet, kib_per_edge: 0.0, servers, key, position: Position::default() };
        reference.round(run).await?;
        reference.collect().await?;
        reference.kib_per_edge =
            (resident_kib(&reference.servers)? - empty_kib) / f64::from(run.options.edges);
        Ok(reference)
    }
}

impl Contender for Reference {
    async fn round(&mut self, run: &Run) -> Result<Duration> {
        let update = serde_json::to_string(&self.next_update(run.options.payload_bytes())?)?;
        let started_at = Moment::now();
        try_join_all(self.servers.iter_mut().map(|server| server.publish(&update))).await?;
        self.fleet.reach(run, self.position.version).await?;
        try_join_all(self.servers.iter_mut().map(|server| server.await_acks(run))).await?;
        Ok(started_at.elapsed())
    }

    async fn collect(&mut self) -> Result<Observations> {
        self.fleet.collect(self.position).await
    }

    fn cpu(&mut self) -> Result<RoundCpu> {
        let servers = total_cpu(self.servers.iter_mut().map(|server| &mut server.process))?;
        Ok(RoundCpu { servers, generators: self.fleet.cpu()? })
    }
}

impl Reference {
    fn next_update(&mut self, payload_bytes: usize) -> Result<Update> {
        let (channel, from) = (self.fleet.names.channel(0), self.position.version);
        let changes = vec![Change::put(KEY.parse()?, random_value(payload_bytes))];
        let (version, digest) =
            (Version::try_from(from.get() + 1)?, Content::from_changes(changes.clone()).digest());
        self.position = Position { version, digest };
        let sig = self.key.sign(&channel, &self.position);
        Ok(Update {
            channel,
            from,
            version,
            digest,
            sig,
            deleted: false,
            empty_sig: None,
            rolled_back: Default::default(),
            changes: changes.into(),
        })
    }
}
