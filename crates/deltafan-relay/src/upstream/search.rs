//! Looking for the best link, for as long as the relay runs.
//!
//! A way to the center beats a parent that is cut off. Among those, the address that is listed first wins.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::{Mutex, OwnedMutexGuard, mpsc, watch},
    task::JoinSet,
    time::{Instant, sleep, timeout},
};

use super::join::{Connector, JoinError, Needs, Welcomed};
use crate::state::RelayState;

/// The longest pause between tries while the relay has no way to the center. Jitter makes it up to twice as long. It
/// is short, so that a standby which has taken over is found quickly.
const LONGEST_PAUSE: Duration = Duration::from_millis(500);
const FIRST_PAUSE: Duration = Duration::from_millis(50);
/// Enough to get from the first pause to the longest, and few enough not to overflow.
const MAX_DOUBLINGS: u32 = 8;
/// How long an address is tried before the next joins in, since it takes long to learn that one is dead.
const HEAD_START: Duration = Duration::from_millis(300);
const MAX_HEAD_STARTS: usize = 4;
/// How often a relay that has a way to the center tries the addresses that it prefers, with the same jitter.
const RETURN_PAUSE: Duration = Duration::from_secs(3);
/// A peer that does not reply to a hello holds up the hellos to other addresses for at most this long.
const TURN_PATIENCE: Duration = Duration::from_secs(3);
/// The same failure is logged at most this often.
const REMINDER_PERIOD: Duration = Duration::from_secs(60);

/// The link that the relay has now. Each number is the index of its address in `--center`.
#[derive(Clone, Copy)]
enum PresentLink {
    /// The relay has no link. Its first try waits for this long.
    Nothing(Duration),
    CutOffParent(usize),
    Parent(usize),
    Center(usize),
}

impl PresentLink {
    /// How long to wait before trying the address at `index`, after `tries` failures. `None` if that address could not
    /// improve on this link.
    fn pause(self, index: usize, tries: u32) -> Option<Duration> {
        let jittered = |pause: Duration| pause.mul_f32(1.0 + fastrand::f32());
        match self {
            Self::Nothing(pause) if tries == 0 => {
                Some(jittered(pause) + HEAD_START * index.min(MAX_HEAD_STARTS) as u32)
            }
            Self::Nothing(_) => {
                let doublings = (tries - 1).min(MAX_DOUBLINGS);
                Some(jittered(LONGEST_PAUSE.min(FIRST_PAUSE * (1 << doublings))))
            }
            // The parent itself need not be tried, because it ends the link once it has found the center again.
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
    present: PresentLink,
    /// Holds back the next hello until this link has become the present one.
    _turn: Option<OwnedMutexGuard<()>>,
}

pub(super) struct Search {
    present: watch::Sender<PresentLink>,
    found: mpsc::Receiver<Found>,
    _tasks: JoinSet<()>,
}

impl Search {
    pub(super) fn start(connector: &Arc<Connector>, state: &Arc<RelayState>) -> Self {
        let present = watch::Sender::new(PresentLink::Nothing(Duration::ZERO));
        let turn = Arc::default();
        let (finds, found) = mpsc::channel(1);
        let seek = |index| Seeker {
            index,
            connector: Arc::clone(connector),
            state: Arc::clone(state),
            present: present.subscribe(),
            turn: Arc::clone(&turn),
            finds: finds.clone(),
        };
        let _tasks = (0..state.config.center.len()).map(|index| seek(index).run()).collect();
        Self { present, found, _tasks }
    }

    /// The link to use from now on. Cancel-safe.
    pub(super) async fn next(&mut self) -> Option<(Welcomed, tracing::Span)> {
        let found = self.found.recv().await?;
        self.present.send_replace(found.present);
        Some((found.welcomed, found.span))
    }

    /// The link has ended. The next try comes after `pause`.
    pub(super) fn start_over(&self, pause: Duration) {
        self.present.send_replace(PresentLink::Nothing(pause));
    }
}

/// A failure that has been logged.
struct Logged {
    cause: String,
    at: Instant,
}

/// The task that tries one address.
struct Seeker {
    index: usize,
    connector: Arc<Connector>,
    state: Arc<RelayState>,
    present: watch::Receiver<PresentLink>,
    /// One hello is under way at a time, because the center ends a relay's link when it takes another.
    turn: Arc<Mutex<()>>,
    finds: mpsc::Sender<Found>,
}

impl Seeker {
    async fn run(mut self) {
        let mut tries = 0;
        let mut logged = None;
        loop {
            let present = *self.present.borrow_and_update();
            let pause = present.pause(self.index, tries);
            tokio::select! {
                biased;
                changed = self.present.changed() => match changed {
                    Ok(()) => tries = 0,
                    Err(_) => return,
                },
                () = sleep(pause.unwrap_or_default()), if pause.is_some() => {
                    tries = tries.saturating_add(1);
                    match self.try_once().await {
                        Ok(()) => logged = None,
                        Err(error) => self.log_failure(error.to_string(), &mut logged),
                    }
                }
            }
        }
    }

    /// Logs a new cause at once. It repeats the last one now and then, unless the relay has another way to the center.
    fn log_failure(&self, cause: String, logged: &mut Option<Logged>) {
        let is_served = matches!(*self.present.borrow(), PresentLink::Parent(_) | PresentLink::Center(_));
        let is_due =
            |last: &Logged| last.cause != cause || (!is_served && last.at.elapsed() > REMINDER_PERIOD);
        if logged.as_ref().is_none_or(is_due) {
            tracing::warn!(center = self.address(), cause, "cannot join the center; retrying");
            *logged = Some(Logged { cause, at: Instant::now() });
        }
    }

    fn address(&self) -> &str {
        &self.state.config.center[self.index]
    }

    async fn try_once(&self) -> Result<(), JoinError> {
        let index = self.index;
        let center = self.address();
        let link = self.connector.dial(center).await?;
        let turn = timeout(TURN_PATIENCE, Arc::clone(&self.turn).lock_owned()).await.ok();
        let present = *self.present.borrow();
        // The relay may have found a better link meanwhile. And only one center is active, so if the relay is linked
        // to it, any other center is a standby or the same one under another address.
        if present.pause(index, 0).is_none()
            || (matches!(present, PresentLink::Center(_)) && link.parent.is_none())
        {
            link.sender.close("the relay has another link");
            return Ok(());
        }
        let needs = Needs {
            needs_center: !matches!(present, PresentLink::Nothing(_)),
            has_keys: self.state.trusting.get(),
        };
        let welcomed = self.connector.greet(link, needs).await?;
        let present = match welcomed.link.parent {
            _ if welcomed.is_cut_off => PresentLink::CutOffParent(index),
            Some(_) => PresentLink::Parent(index),
            None => PresentLink::Center(index),
        };
        let event = match present {
            PresentLink::CutOffParent(_) => "linked to a parent that has lost the center",
            PresentLink::Parent(_) => "linked to the center through a parent",
            _ => "linked to the center",
        };
        tracing::info!(center, name = %self.connector.hello.name, link = %welcomed.link.sender.kind(), "{event}");
        let span = tracing::info_span!("link", center);
        _ = self.finds.send(Found { welcomed, span, present, _turn: turn }).await;
        Ok(())
    }
}
