//! A generator: one process and one thread that play thousands of edges, as the conductor orders.

mod blobs;
mod decoder;
mod dialer;
mod edge;
mod encoder;
mod follower;
mod journal;
pub(crate) mod orders;
mod swarm;
mod turnover;
mod verifier;

use std::io::{self, Write};
use std::time::Duration;

use anyhow::Result;
use mio::{Events, Poll};

use self::orders::{Observations, Order, Progress};
use self::swarm::Swarm;
use crate::clock::Moment;
use crate::process;
use crate::wire::socket::Peer;

pub(crate) const ROLE: &str = "deltafan-generator";
/// The longest that a timer may be late when no socket is ready.
const TICK: Duration = Duration::from_millis(20);

pub(crate) fn main() -> Result<()> {
    let mut poll = Poll::new()?;
    let lines = process::orders::listen(&poll)?;
    let mut swarm = Swarm::new(serde_json::from_str(&lines.recv()?)?, poll.registry().try_clone()?)?;
    let mut events = Events::with_capacity(1024);
    let mut answer_by: Option<Moment> = None;
    loop {
        let timeout = answer_by.map(|deadline| deadline - Moment::now());
        let timeout = timeout.into_iter().chain(swarm.has_timers().then_some(TICK)).min();
        match poll.poll(&mut events, timeout) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            result => result?,
        }
        for event in events.iter().filter(|event| event.token() != process::orders::TOKEN) {
            swarm.serve(event.token(), if event.is_read_closed() { Peer::Closed } else { Peer::Open });
        }
        for line in lines.try_iter() {
            let mut observations = Observations::default();
            match serde_json::from_str(&line)? {
                Order::Reach { version, patience } => {
                    swarm.aim_at(version);
                    answer_by = Some(Moment::now().after(patience));
                    continue;
                }
                Order::SetTenth(mode) => swarm.set_tenth(mode),
                Order::Revive => swarm.revive(),
                Order::SetChurn(churn) => swarm.turnover.set(churn),
                Order::SetFault(fault) => swarm.set_fault(fault),
                Order::Collect => observations = swarm.collect(),
            }
            answer(&Progress { observations, ..swarm.progress() })?;
        }
        swarm.run_timers();
        if answer_by.take_if(|deadline| swarm.has_arrived() || *deadline <= Moment::now()).is_some() {
            answer(&swarm.progress())?;
        }
    }
}

fn answer(progress: &Progress) -> Result<()> {
    Ok(writeln!(io::stdout(), "{}", serde_json::to_string(progress)?)?)
}
