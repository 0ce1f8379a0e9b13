//! Finding where to start from, given what a relay says that it holds.

use std::sync::Arc;
use std::time::Duration;

use deltafan_core::{SignedPosition, Version};
use deltafan_link::{Down, Follow};

use super::Phase;
use super::offer::{Base, position_of};
use crate::machine::channel::{Channel, Verdict};
use crate::machine::context::Context;
use crate::machine::job::Rows;
use crate::machine::relays::RelayId;

const REST: Duration = Duration::from_secs(1);

impl Channel {
    pub(crate) fn follow(&mut self, relay: RelayId, follow: Follow, context: &mut Context) {
        let place = self.followers.place_of(relay).unwrap_or_else(|| self.add_follower(relay, context));
        let follower = &mut self.followers.list[place];
        let was_unasked = std::mem::take(&mut follower.is_unasked);
        match &follower.phase {
            Phase::Sent(offer) if follow.confirms && offer.is_confirmed_by(&follow) => {
                (follower.confirmed, follower.has_stumbled) = (offer.newest_version(), false);
                follower.phase = Phase::Holds(Arc::clone(offer));
                let outdated_at = follower.outdated_at;
                self.set_behind_since(place, outdated_at, context);
            }
            Phase::Holds(offer) if follow.confirms && offer.is_confirmed_by(&follow) => {}
            // The question crossed a snapshot that answers it.
            _ if was_unasked && !follow.confirms && follow.stable.is_none() => {}
            // A relay that refuses every transfer must not be sent them in a tight loop.
            _ if follow.confirms && std::mem::replace(&mut follower.has_stumbled, true) => {
                follower.phase = Phase::Resting(context.now.after(REST), Box::new(follow));
            }
            _ => self.start_from(place, follow, context),
        }
    }

    pub(super) fn start_from(&mut self, place: usize, follow: Follow, context: &mut Context) {
        self.followers.list[place].confirmed = Version::ZERO;
        let is_foreign = |signed: &&SignedPosition| {
            matches!(self.verdict_on(signed.position), Verdict::Foreign)
                && self.is_signed_by_center(signed, context)
        };
        if let Some(foreign) = follow.candidate.iter().chain(&follow.stable).find(is_foreign) {
            return self.park_diverged(place, foreign.position.version, &follow, context);
        }
        let Some(stable) = position_of(follow.stable.as_ref()) else {
            return self.transfer(place, Base::default(), context);
        };
        match self.verdict_on(stable) {
            Verdict::Ours if !follow.snapshot => self.catch_up(place, stable.version, &follow, context),
            Verdict::Stored(scan) => {
                let judge = move |rows: Rows| rows.map(|rows| Verdict::from_rows(stable, &rows));
                self.prepare(place, Some(scan), judge, context, move |channel, place, verdict, context| {
                    let is_signed =
                        || follow.stable.as_ref().is_some_and(|it| channel.is_signed_by_center(it, context));
                    let is_recovered = stable.version < channel.head.record.recovered_at();
                    match verdict {
                        Ok(Verdict::Foreign) if !is_recovered && is_signed() => {
                            channel.park_diverged(place, stable.version, &follow, context);
                        }
                        Ok(_) => channel.transfer(place, Base::default(), context),
                        Err(_) => {
                            let until = context.now.after(REST);
                            channel.followers.list[place].phase = Phase::Resting(until, Box::new(follow));
                        }
                    }
                });
            }
            _ => self.transfer(place, Base::default(), context),
        }
    }

    /// Sends the difference from `version`, which history holds, or a snapshot where that is cheaper.
    fn catch_up(&mut self, place: usize, version: Version, follow: &Follow, context: &mut Context) {
        let (offer, candidate) = (self.offer(context), position_of(follow.candidate.as_ref()));
        let wanted = offer.stable_position();
        if wanted == position_of(follow.stable.as_ref()) || wanted == candidate {
            return self.transfer(place, offer.own_base(candidate), context);
        }
        let Some(rewind) = self.worthwhile_rewind_to(version) else {
            return self.transfer(place, Base::default(), context);
        };
        let scan = rewind.scan();
        let find_base = move |rows: Rows| match rows.and_then(|rows| rewind.content(&rows)) {
            Ok(content) => Base { version, content, churn: None, candidate },
            Err(_) => Base::default(),
        };
        self.transfer_by_job(place, scan, find_base, context);
    }

    fn park_diverged(&mut self, place: usize, foreign: Version, follow: &Follow, context: &mut Context) {
        self.diverge(foreign);
        self.set_behind_since(place, None, context);
        let follower = &mut self.followers.list[place];
        follower.phase = Phase::Diverged(position_of(follow.stable.as_ref()).unwrap_or_default().version);
        context.send(follower.relay, Down::Diverged(self.name.clone()));
    }
}
