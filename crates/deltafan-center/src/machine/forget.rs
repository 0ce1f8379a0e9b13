//! Removing edges and relays that are gone for good.

use std::collections::BTreeMap;
use std::time::Duration;

use deltafan_api::{ErrorCode, ForgetRequest, Forgotten, Refusal};
use deltafan_core::{ChannelName, EdgeId, RelayName};

use super::Center;
use super::ledger::MemberId;
use super::relays::RelayId;

const TIDY_EVERY: Duration = Duration::from_secs(60 * 60);

impl Center {
    pub(super) fn forget(&mut self, request: &ForgetRequest) -> Result<Forgotten, Refusal> {
        let before = self.context.directory.len();
        match (&request.edges[..], &request.relay) {
            ([], Some(relay)) => self.forget_named_relay(relay)?,
            (edges @ [_, ..], None) => self.forget_edges(edges)?,
            _ => return Err(Refusal::new(ErrorCode::BadRequest, "give either \"edges\" or \"relay\"")),
        }
        self.flush(self.context.now);
        Ok(Forgotten { edges: (before - self.context.directory.len()) as u64 })
    }

    fn forget_edges(&mut self, edges: &[EdgeId]) -> Result<(), Refusal> {
        let mut members: BTreeMap<ChannelName, Vec<MemberId>> = BTreeMap::new();
        for (id, edge) in edges.iter().filter_map(|id| Some((id, self.context.directory.get(id)?))) {
            if edge.is_online() {
                let message = format!("edge {id} is online; stop it before forgetting it");
                return Err(Refusal::new(ErrorCode::Conflict, message));
            }
            for (channel, member) in edge.memberships() {
                members.entry(channel.clone()).or_default().push(*member);
            }
        }
        if members.is_empty() {
            return Err(Refusal::new(ErrorCode::NotFound, "the center knows none of these edges"));
        }
        for (name, members) in members {
            self.with_channel(&name, |channel, context| channel.ledger.forget(&name, &members, context));
        }
        Ok(())
    }

    fn forget_named_relay(&mut self, name: &RelayName) -> Result<(), Refusal> {
        let Some(id) = self.context.relays.named(name) else {
            return Err(Refusal::new(ErrorCode::NotFound, format!("the center knows no relay named {name}")));
        };
        if self.context.relays[id].link.is_some() {
            let message = format!("relay {name} is connected; stop it before forgetting it");
            return Err(Refusal::new(ErrorCode::Conflict, message));
        }
        self.forget_relay(id);
        Ok(())
    }

    fn forget_relay(&mut self, id: RelayId) {
        for (name, channel) in &mut self.channels {
            let members = channel.ledger.last_seen_behind(id);
            if !members.is_empty() {
                channel.ledger.forget(name, &members, &mut self.context);
                self.touched.insert(name.clone());
            }
        }
        self.context.relays.remove(id);
        self.saver.schedule(&self.context);
    }

    /// Forgets relays that have been away too long, and suspicions that have passed.
    pub(super) fn tidy(&mut self) {
        let (now, forget_after) = (self.context.now, self.context.settings.forget_after);
        self.tidy_at = now.after(forget_after.clamp(Duration::from_secs(1), TIDY_EVERY));
        self.context.duplicates.tidy(now.instant);
        self.context.relays.stop_expecting(now.instant);
        if !self.context.relays.unsaved.is_empty() {
            self.saver.schedule(&self.context);
        }
        let gone = self.context.relays.iter().filter(|(_, relay)| {
            relay.link.is_none() && now.wall_ms().since(relay.last_contact) >= forget_after
        });
        for id in gone.map(|(id, _)| id).collect::<Vec<_>>() {
            self.forget_relay(id);
        }
    }
}
