//! Answering a relay that asks about a version which an edge holds and it does not.

use deltafan_link::{Down, Lookup, LookupOutcome};

use crate::machine::channel::{Channel, Rewind, Verdict};
use crate::machine::context::Context;
use crate::machine::job::Rows;
use crate::machine::relays::RelayId;
use crate::machine::{Job, LinkId, Output};

/// The most old versions being rebuilt at once. Past it an edge gets a snapshot.
const MAX_REWINDS: usize = 256;

fn answer(link: LinkId, question: Lookup, outcome: LookupOutcome, context: &mut Context) {
    if context.relays.by_link.contains_key(&link) {
        context.outputs.push_back(Output::Send(link, Down::LookedUp { lookup: question, outcome }));
    }
}

impl Channel {
    pub(crate) fn recall(&mut self, relay: RelayId, link: LinkId, question: Lookup, context: &mut Context) {
        let signed = question.signed.as_ref().filter(|signed| {
            signed.position.version == question.version && self.is_signed_by_center(signed, context)
        });
        let Some(position) = signed.map(|signed| signed.position) else {
            return self.recall_content(relay, link, question, context);
        };

        match self.verdict_on(position) {
            Verdict::Ours => self.recall_content(relay, link, question, context),
            Verdict::Stored(scan) => {
                let judge = move |rows: Rows| {
                    rows.map_or(Verdict::LeftBehind, |rows| Verdict::from_rows(position, &rows))
                };
                context.start(Job::resuming(
                    &self.name,
                    Some(scan),
                    judge,
                    move |channel, verdict, context| {
                        channel.recall_verdict(link, question, &verdict, context);
                    },
                ));
            }
            verdict => self.recall_verdict(link, question, &verdict, context),
        }
    }

    fn recall_verdict(&mut self, link: LinkId, question: Lookup, verdict: &Verdict, context: &mut Context) {
        let is_foreign =
            matches!(verdict, Verdict::Foreign) && question.version >= self.head.record.recovered_at();
        if is_foreign {
            self.diverge(question.version);
        }
        answer(
            link,
            question,
            if is_foreign { LookupOutcome::Foreign } else { LookupOutcome::Gone },
            context,
        );
    }

    fn recall_content(&self, relay: RelayId, link: LinkId, question: Lookup, context: &mut Context) {
        let is_useful = question.version < question.base
            && !self.followers.has_diverged(relay)
            && context.recalls_running < MAX_REWINDS;
        let rewinds = is_useful
            .then(|| self.worthwhile_rewind_to(question.version).zip(self.rewind_to(question.base).ok()));
        let Some((old, base)) = rewinds.flatten() else {
            return answer(link, question, LookupOutcome::Gone, context);
        };
        let scan = Rewind::scan_for_all([&old, &base]);
        let rebuild = move |rows: Rows| {
            let rows = rows.ok()?;
            let changes = base.content(&rows).ok()?.diff(&old.content(&rows).ok()?);
            Some(LookupOutcome::Found { position: old.target, changes })
        };
        context.recalls_running += 1;
        context.start(Job::resuming(&self.name, scan, rebuild, move |_, found, context| {
            context.recalls_running -= 1;
            answer(link, question, found.unwrap_or(LookupOutcome::Gone), context);
        }));
    }
}
