//! Scripted relays: real links to a real center, on which edges that have no sockets arrive and answer.

mod links;
mod relay;
mod script;

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::Result;
use deltafan_api::{IssuedToken, TokenRequest};
use deltafan_core::Role;
use reqwest::Method;

pub(crate) use self::links::{ROLE, main};
pub(crate) use self::script::{Cast, Progress, Reaction};
use self::script::{Order, Script};
use crate::clock::Moment;
use crate::deployment::Deployment;
use crate::process::{Process, Program};
use crate::run::Run;

const POLL_PAUSE: Duration = Duration::from_millis(50);

/// The conductor's handle on the relays, which are killed when it is dropped.
pub(crate) struct ScriptedRelays(Process);

impl ScriptedRelays {
    /// The channels of `cast` must be published already.
    pub(crate) async fn start(run: &Run, deployment: &mut Deployment, cast: Cast) -> Result<Self> {
        let request = TokenRequest::new(Role::Relay);
        let token: IssuedToken = deployment.center.call(Method::POST, "tokens", &request).await?;
        let (name, program) = (format!("scripted relays {}", cast.names.run), Program::Role(ROLE));
        let script = Script { center: deployment.own_servers()?.link_address, join_token: token.token, cast };
        let mut process = Process::spawn(name, program, &[], &run.placement.others, run.directory.path())?;
        process.write_line(&serde_json::to_vec(&script)?).await?;
        Ok(Self(process))
    }

    pub(crate) async fn use_center(&mut self, address: SocketAddr) -> Result<()> {
        self.order(Order::UseCenter(address)).await.map(drop)
    }

    /// Returns when the center has stored all that the relays have to report.
    pub(crate) async fn await_settled(&mut self, run: &Run) -> Result<Progress> {
        self.await_progress(run, "have reports that the center did not settle", |it| it.unsettled_relays == 0)
            .await
    }

    /// Returns when every channel has come again, signed by a second key.
    pub(crate) async fn await_second_signatures(&mut self, run: &Run) -> Result<()> {
        self.await_progress(run, "lack signatures by the new key", |it| it.signed_by_one_key == 0)
            .await
            .map(drop)
    }

    async fn await_progress(
        &mut self,
        run: &Run,
        failure: &str,
        is_done: impl Fn(&Progress) -> bool,
    ) -> Result<Progress> {
        let started_at = Moment::now();
        loop {
            let progress = self.order(Order::ShowProgress).await?;
            if is_done(&progress) {
                return Ok(progress);
            } else if started_at.elapsed() > run.options.timeout {
                return Err(self.0.failure(failure));
            }
            tokio::time::sleep(POLL_PAUSE).await;
        }
    }

    async fn order(&mut self, order: Order) -> Result<Progress> {
        self.0.write_line(&serde_json::to_vec(&order)?).await?;
        Ok(serde_json::from_str(&self.0.read_line().await?)?)
    }
}
