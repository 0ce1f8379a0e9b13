//! Statuses, waits, lists of edges and results, judged by the checker's own lists and by what the edges really did.

use super::{
    Run,
    lists::{List, Lists},
    require,
};
use crate::facts::{Cause, Channel, Edge, Fact, Place, STATE, Status};

/// What a caller has asked about.
#[derive(Clone, Copy, Debug)]
struct Question {
    channel: Channel,
    version: u64,
    /// One message, and not all that the version sent.
    number: Option<u64>,
    asked_at: Place,
    replied_at: Place,
}

/// How the edges really stood.
#[derive(Debug)]
struct Truth {
    confirmed: Vec<Edge>,
    /// Those that were on the list when the question was asked, and had neither confirmed nor left by the reply.
    owing: Vec<Edge>,
    /// How many have been on the list.
    listed: u64,
}

impl Question {
    fn of_status(run: &Run, status: &Status, replied_at: Place) -> Self {
        let message = status.number.and_then(|number| run.lineage.messages.get(&number));
        let version = message.map_or(status.version, |message| message.version);
        Self {
            channel: status.channel,
            version,
            number: status.number,
            asked_at: status.asked_at,
            replied_at,
        }
    }

    /// Rule 3: an edge confirms a version by applying it or a later one that has its change, and a message by running it.
    fn is_confirmed_by(self, edge: Edge, run: &Run, lists: &Lists) -> bool {
        let Self { channel, version, .. } = self;
        let batch = run.lineage.versions.get(&(channel, version)).and_then(|made| made.sent.clone());
        if let Some(mut numbers) = self.number.map(|number| number..=number).or(batch) {
            return numbers.all(|number| run.has_run(edge, number, self.replied_at));
        }
        let listing = lists.listing(List::Version(channel, version), edge);
        let rejected_at = listing.and_then(|listing| listing.rejected_at);
        // An id that its timer has dropped comes back as a new edge, beside the one that failed.
        let has_rejected =
            channel == STATE && rejected_at.is_some_and(|at| at < self.asked_at && lists.has_known(edge, at));
        run.acks_before(edge, self.replied_at)
            .any(|acked| acked == version || (!has_rejected && run.lineage.includes(channel, acked, version)))
    }

    fn truth(self, run: &Run, lists: &Lists) -> Truth {
        let confirmed: Vec<_> =
            run.tracked(self.channel).filter(|edge| self.is_confirmed_by(*edge, run, lists)).collect();
        // Nobody has to apply a change that was taken back.
        if self.is_undone(run) {
            return Truth { confirmed, owing: Vec::new(), listed: 0 };
        }
        // A version that only takes messages out is judged by the newest message before it, so it needs both lists.
        let sending = run.lineage.newest_sending(self.channel, self.version).unwrap_or(self.version);
        let own_list = List::Version(self.channel, self.version);
        let sending_list = List::Version(self.channel, sending);
        let listed = lists.ever_on_both(own_list, sending_list, self.asked_at);

        let is_owing = |edge: &Edge| {
            lists.listing(own_list, *edge).is_some()
                && lists.listing(sending_list, *edge).is_some()
                && !confirmed.contains(edge)
        };
        let owing = listed.iter().copied().filter(is_owing).collect();
        Truth { confirmed, owing, listed: listed.len() as u64 }
    }

    /// Whether a rollback, a recovery or a deletion has made a version that lacks its change.
    fn is_undone(self, run: &Run) -> bool {
        let mut later = run.lineage.later(self.channel, self.version, self.replied_at);
        later.any(|(later, _)| !run.lineage.includes(self.channel, later, self.version))
    }
}

pub(super) fn only_confirmations_count(run: &Run) -> Result<(), String> {
    run.replay(|lists, place, fact| {
        match *fact {
            Fact::Status(ref status) => {
                let Truth { confirmed, .. } = Question::of_status(run, status, place).truth(run, lists);
                require!(
                    status.counts.acked <= confirmed.len() as u64,
                    "the edges {confirmed:?} have confirmed, and the center says {status:?}"
                );
            }
            Fact::Counted { edge, of: Some(version), ref state, asked_at, .. } if state == "acked" => {
                let channel = run.edges[&edge].channel;
                let question = Question { channel, version, number: None, asked_at, replied_at: place };
                require!(
                    question.is_confirmed_by(edge, run, lists),
                    "edge {edge} has not confirmed version {version}, and reads as acked"
                );
            }
            Fact::Results { number, ran, .. } => {
                let truly_ran = run.edges.keys().filter(|edge| run.has_run(**edge, number, place)).count();
                require!(ran <= truly_ran as u64, "{truly_ran} edges ran message {number}, and not {ran}");
            }
            _ => {}
        }
        Ok(())
    })
}

pub(super) fn nobody_drops_off_a_list(run: &Run) -> Result<(), String> {
    run.replay(|lists, place, fact| {
        let question;
        let unconfirmed;
        let expected;
        let left;
        match fact {
            Fact::Status(status) => {
                question = Question::of_status(run, status, place);
                unconfirmed = status.counts.expected.saturating_sub(status.counts.acked);
                expected = status.counts.expected;
                left = status.counts.left;
            }
            &Fact::Results { number, ran, not_run, left: counted_as_left, is_partial, asked_at } => {
                let Some(message) = run.lineage.messages.get(&number) else { return Ok(()) };
                let channel = message.channel;
                if is_partial {
                    let is_old = run.was_dropped_before_a_restart(channel, message.version, place);
                    let is_lost = lists.opened_at(List::Version(channel, message.version)).is_none();
                    require!(
                        is_old || is_lost,
                        "history still has the message, so its list must be known: {fact:?}"
                    );
                    return Ok(());
                }
                question = Question {
                    channel,
                    version: message.version,
                    number: Some(number),
                    asked_at,
                    replied_at: place,
                };
                unconfirmed = not_run;
                expected = ran + not_run;
                left = counted_as_left;
            }
            _ => return Ok(()),
        }
        let Truth { owing, listed, .. } = question.truth(run, lists);
        require!(unconfirmed >= owing.len() as u64, "the edges {owing:?} must still confirm: {fact:?}");
        require!(expected + left >= listed, "{listed} edges were listed, and some went unseen: {fact:?}");
        let departures = lists.most_departures(question.channel);
        require!(left <= departures, "at most {departures} edges have left: {fact:?}");
        Ok(())
    })
}

pub(super) fn waits_need_their_share_of_the_list(run: &Run) -> Result<(), String> {
    run.replay(|lists, place, fact| {
        let Fact::Status(status @ Status { wait: Some(percent), reached: Some(true), .. }) = fact else {
            return Ok(());
        };
        let truth = Question::of_status(run, status, place).truth(run, lists);
        let confirmed = truth.confirmed.len() as u64;
        let listed = confirmed + truth.owing.len() as u64;
        require!(
            confirmed > 0 && 100 * confirmed >= percent * listed,
            "{truth:?}, and the center says {status:?}"
        );
        require!(
            100 * status.counts.acked >= percent * status.counts.expected,
            "its own counts fall short: {status:?}"
        );
        Ok(())
    })
}

pub(super) fn undone_versions_read_as_rolled_back(run: &Run) -> Result<(), String> {
    run.replay(|lists, place, fact| {
        let Fact::Status(status) = fact else { return Ok(()) };
        let Status { channel, version, .. } = *status;
        let may_be_undone = Question::of_status(run, status, place).is_undone(run);
        let lacks_it = |newest: u64| newest > version && !run.lineage.includes(channel, newest, version);
        require!(
            !status.is_rolled_back || may_be_undone || lacks_it(lists.newest_stored(channel)),
            "nothing has undone {status:?}"
        );

        // A message that has run stays run.
        let is_undone = channel == STATE
            && lists.newest_before(channel, status.asked_at).is_some_and(lacks_it)
            && lacks_it(lists.newest_stored(channel));
        if is_undone {
            let is_deleted =
                run.lineage.later(channel, version, place).any(|(_, it)| it.cause == Cause::Deletion);
            require!(
                status.reached != Some(true) && (status.is_rolled_back || is_deleted),
                "the channel no longer has the change of {status:?}"
            );
        }
        Ok(())
    })
}
