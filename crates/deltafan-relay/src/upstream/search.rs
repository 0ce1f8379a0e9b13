//! Looking for the best link, for as long as the relay runs.
//!
//! A way to the center beats a parent that is cut off. Among those, the address that is listed first wins.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::{Mutex, OwnedMutexGuard, mpsc, watch},
    task::JoinSet,
    time::{Instant, sleep, timeout},
};

use super::join::{Connector, JoinError, Welcomed};
use crate::state::RelayState;

/// With its jitter, a pause is up to twice this. It is short, so that a standby is found quickly.
const LONGEST_PAUSE: Duration = Duration::from_millis(500);
const FIRST_PAUSE: Duration = Duration::from_millis(50);
/// How long an address is tried before the next joins in, since a dead one takes long to tell.
const HEAD_START: Duration = Duration::from_millis(300);
const MAX_HEAD_STARTS: usize = 4;
/// How often a relay that has a way to the center tries the addresses that it prefers, with the same jitter.
const RETURN_PAUSE: Duration = Duration::from_secs(3);
/// A peer that does not reply to its hello holds up the others for this long.
const TURN_PATIENCE: Duration = Duration::from_secs(3);
/// The same failure is logged no more often.
const REMINDER_PERIOD: Duration = Duration::from_secs(60);

/// The link that the relay has.
#[derive(Clone, Copy)]
enum Has {
    /// The first try waits for this long.
    Nothing(Duration),
    CutOffParent(usize),
    Parent(usize),
    Center(usize),
}

impl Has {
    /// How long to wait before trying the address at `index`, if that is worth it. `tries` have failed.
    fn pause(self, index: usize, tries: u32) -> Option<Duration> {
        let jittered = |pause: Duration| pause.mul_f32(1.0 + fastrand::f32());
        match self {
            Self::Nothing(pause) if tries == 0 => {
                Some(jittered(pause) + HEAD_START * index.min(MAX_HEAD_STARTS) as u32)
            }
            Self::Nothing(_) => Some(jittered(LONGEST_PAUSE.min(FIRST_PAUSE * (1 << (tries - 1).min(8))))),
            // That parent ends the link once it has a better one to give.
            Self::CutOffParent(own) => (index != own).then(|| jittered(LONGEST_PAUSE)),
            Self::Parent(own) | Self::Center(own) => (index < own).then(|| jittered(RETURN_PAUSE)),
        }
    }
}

/// A link that is better than the present one.
pub(super) struct Found {
    pub(super) welcomed: Welcomed,
    /// For all that is logged about this link.
    pub(super) span: tracing::Span,
    has: Has,
    _turn: Option<OwnedMutexGuard<()>>,
}

pub(super) struct Search {
    has: watch::Sender<Has>,
    found: mpsc::Receiver<Found>,
    _tasks: JoinSet<()>,
}

impl Search {
    pub(super) fn start(connector: &Arc<Connector>, state: &Arc<RelayState>) -> Self {
        let (has, turn, (finds, found)) =
            (watch::Sender::new(Has::Nothing(Duration::ZERO)), Arc::default(), mpsc::channel(1));
        let seek = |index| Seeker {
            index,
            connector: Arc::clone(connector),
            state: Arc::clone(state),
            has: has.subscribe(),
            turn: Arc::clone(&turn),
            finds: finds.clone(),
        };
        let _tasks = (0..state.config.center.len()).map(|index| seek(index).run()).collect();
        Self { has, found, _tasks }
    }

    /// The link to use from now on. Cancel-safe.
    pub(super) async fn next(&mut self) -> Option<(Welcomed, tracing::Span)> {
        let found = self.found.recv().await?;
        self.has.send_replace(found.has);
        Some((found.welcomed, found.span))
    }

    /// The link has ended. The next try comes after `pause`.
    pub(super) fn start_over(&self, pause: Duration) {
        self.has.send_replace(Has::Nothing(pause));
    }
}

/// Tries one address.
struct Seeker {
    index: usize,
    connector: Arc<Connector>,
    state: Arc<RelayState>,
    has: watch::Receiver<Has>,
    /// One hello is under way at a time, because the center ends a relay's link when it takes another.
    turn: Arc<Mutex<()>>,
    finds: mpsc::Sender<Found>,
}

impl Seeker {
    async fn run(mut self) {
        let (mut tries, mut logged) = (0, None::<(String, Instant)>);
        loop {
            let has = *self.has.borrow_and_update();
            let pause = has.pause(self.index, tries);
            tokio::select! {
                biased;
                changed = self.has.changed() => match changed {
                    Ok(()) => tries = 0,
                    Err(_) => return,
                },
                () = sleep(pause.unwrap_or_default()), if pause.is_some() => {
                    tries = tries.saturating_add(1);
                    let Err(cause) = self.try_once().await.map_err(|cause| cause.to_string()) else {
                        logged = None;
                        continue;
                    };
                    let is_served = matches!(*self.has.borrow(), Has::Parent(_) | Has::Center(_));
                    let is_due = |at: &Instant| !is_served && at.elapsed() > REMINDER_PERIOD;
                    if logged.as_ref().is_none_or(|(last, at)| *last != cause || is_due(at)) {
                        tracing::warn!(center = self.address(), cause, "cannot join the center; retrying");
                        logged = Some((cause, Instant::now()));
                    }
                }
            }
        }
    }

    fn address(&self) -> &str {
        &self.state.config.center[self.index]
    }

    async fn try_once(&self) -> Result<(), JoinError> {
        let (index, center) = (self.index, self.address());
        let link = self.connector.dial(center).await?;
        let turn = timeout(TURN_PATIENCE, Arc::clone(&self.turn).lock_owned()).await.ok();
        let has = *self.has.borrow();
        // Only one center is active, so another is a standby or the same.
        if has.pause(index, 0).is_none() || (matches!(has, Has::Center(_)) && link.parent.is_none()) {
            link.sender.close("the relay has another link");
            return Ok(());
        }
        let needs_center = !matches!(has, Has::Nothing(_));
        let welcomed = self.connector.greet(link, needs_center, self.state.trusting.get()).await?;
        let (has, event) = match welcomed.link.parent {
            _ if welcomed.is_cut_off => {
                (Has::CutOffParent(index), "linked to a parent that has lost the center")
            }
            Some(_) => (Has::Parent(index), "linked to the center through a parent"),
            None => (Has::Center(index), "linked to the center"),
        };
        tracing::info!(center, name = %self.connector.hello.name, link = %welcomed.link.sender.kind(), "{event}");
        let span = tracing::info_span!("link", center);
        _ = self.finds.send(Found { welcomed, span, has, _turn: turn }).await;
        Ok(())
    }
}
