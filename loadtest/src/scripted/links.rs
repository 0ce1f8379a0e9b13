//! The process that holds the links of all the scripted relays.

use std::cell::{Cell, RefCell};
use std::io::{self, Write};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use deltafan_core::token;
use deltafan_link::quic::{DEFAULT_LINK_TIMEOUT, Dialer, LinkError};
use deltafan_link::{Down, Features, Hello, Up};
use deltafan_server::token::Claims;
use futures_util::future::try_join_all;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::time::{sleep, sleep_until};

use super::relay::{Relay, SHARDS};
use super::script::{Order, Progress, Script};
use crate::deployment::local::region_of;

pub(crate) const ROLE: &str = "deltafan-scripted-relays";
const REJOIN_PAUSE_MS: std::ops::Range<u64> = 50..500;

#[tokio::main(flavor = "current_thread")]
pub(crate) async fn main() -> Result<()> {
    let mut lines = BufReader::new(tokio::io::stdin()).lines();
    let Script { center, join_token, cast } =
        serde_json::from_str(&lines.next_line().await?.context("no script")?)?;
    let ca = token::unverified_claims::<Claims>(&join_token)?.ca_der().context("not a join token")?;
    let choice =
        std::env::var("DELTAFAN_LINK").as_deref().unwrap_or("auto").parse().map_err(anyhow::Error::msg)?;
    let dialer = Dialer::new(&ca, DEFAULT_LINK_TIMEOUT)?.over(choice);
    let (center, cast) = (Cell::new(center), Arc::new(cast));
    let mut relays = Vec::new();
    for number in 0..cast.relays {
        let hello = Hello {
            joining: Default::default(),
            token: join_token.clone(),
            name: cast.relay_name(number).parse()?,
            region: region_of(number).parse()?,
            release: "scripted".into(),
            shards: SHARDS,
            warm: Vec::new(),
            features: Features::default(),
        };
        relays.push((hello, RefCell::new(Relay::new(Arc::clone(&cast), number)?)));
    }

    let linking =
        try_join_all(relays.iter().map(|(hello, relay)| stay_linked(&dialer, &center, hello, relay)));
    let obeying = async {
        while let Some(line) = lines.next_line().await? {
            if let Order::UseCenter(address) = serde_json::from_str(&line)? {
                center.set(address);
            }
            let mut progress = Progress::default();
            for relay in relays.iter().map(|(_, relay)| relay.borrow()) {
                progress.unsettled_relays += u32::from(!relay.is_settled());
                progress.signed_by_one_key += relay.signed_by_one_key();
                progress.links += relay.links();
            }
            writeln!(io::stdout(), "{}", serde_json::to_string(&progress)?)?;
        }
        Ok(())
    };
    tokio::select! {
        outcome = linking => outcome.map(drop),
        outcome = obeying => outcome,
    }
}

async fn stay_linked(
    dialer: &Dialer,
    center: &Cell<SocketAddr>,
    hello: &Hello,
    relay: &RefCell<Relay>,
) -> Result<()> {
    loop {
        if let Err(error) = carry(dialer, center.get(), hello, relay).await {
            eprintln!("{}: {}", hello.name, error.downcast::<LinkError>()?);
        }
        sleep(Duration::from_millis(fastrand::u64(REJOIN_PAUSE_MS))).await;
    }
}

/// Plays the relay on one link, until that ends with a [`LinkError`].
async fn carry(dialer: &Dialer, center: SocketAddr, hello: &Hello, relay: &RefCell<Relay>) -> Result<()> {
    let (sender, mut receiver) = dialer.dial(&center.to_string()).await?;
    // Where a send fails, the receiver is about to say why.
    let _ = sender.send(Up::Hello(hello.clone())).await;
    while !matches!(receiver.recv().await?, Down::Welcome { .. }) {}
    relay.borrow_mut().handle_linked(Instant::now());
    loop {
        while let Some(message) = receiver.try_recv() {
            relay.borrow_mut().handle(message, Instant::now())?;
        }
        let next = relay.borrow_mut().poll(Instant::now())?;
        if let Some(message) = next {
            let _ = sender.send(message).await;
            // The relays take turns, one message each.
            tokio::task::yield_now().await;
            continue;
        }
        let deadline = relay.borrow().deadline();
        tokio::select! {
            message = receiver.recv() => relay.borrow_mut().handle(message?, Instant::now())?,
            () = sleep_until(deadline.unwrap_or_else(Instant::now).into()), if deadline.is_some() => {}
        }
    }
}
