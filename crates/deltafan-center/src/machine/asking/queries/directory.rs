//! Edges by id, each with its entries in all its channels.

use deltafan_api::{
    EdgeChannel, EdgeDetail, EdgeSearch, EdgeSearchQuery, EdgeState, ErrorCode, Refusal, page_rows,
};
use deltafan_core::limits::MAX_LABELS;
use deltafan_core::{ChannelName, EdgeId, Profile, RelayName};

use super::listing::{Catalog, Listing};
use super::search::Search;
use crate::machine::asking::paging::{Page, page};
use crate::machine::asking::reply::{ReplyBody, ShownEdges};
use crate::machine::asking::request::{LedgerNeed, Needs, Quota, Request};
use crate::machine::asking::scope::Scope;
use crate::machine::counting::identity;
use crate::machine::counting::ledger::{Entry, Selection};

/// A slice has a budget, of which passing over an id costs one. Describing an entry costs this much.
const IDS_PER_ENTRY: usize = 4;

impl Request<EdgeDetail> {
    /// Describes one edge, with its entry in each of the channels in `scope`.
    pub fn edge(scope: Scope, id: EdgeId) -> Self {
        Self::listing(Needs { quota: Quota::Reads, ledger: LedgerNeed::Needed }, show_edge(scope, id))
    }
}

impl ReplyBody for EdgeDetail {
    fn shown_edges(&self) -> ShownEdges<'_> {
        ShownEdges::OfAnyChannel
    }
}

impl Request<EdgeSearch> {
    /// Finds edges on the channels in `scope`, and describes each as [`Request::edge`] does.
    pub fn search_edges(scope: Scope, query: EdgeSearchQuery) -> Self {
        Self::listing(Needs { quota: Quota::Reads, ledger: LedgerNeed::Needed }, search_edges(scope, query))
    }
}

impl ReplyBody for EdgeSearch {
    fn shown_edges(&self) -> ShownEdges<'_> {
        ShownEdges::OfAnyChannel
    }
}

impl Request<bool> {
    /// Tells whether any channel counts an edge with this id.
    pub fn is_counted(id: EdgeId) -> Self {
        Self::listing(Needs { quota: Quota::Reads, ledger: LedgerNeed::Needed }, identity::is_counted(id))
    }
}

/// Gathers one edge's entries. That may take many slices, since an edge may have an entry in every channel.
struct Describer {
    edge: EdgeId,
    /// The last channel that it has passed.
    after: Option<ChannelName>,
    /// `None` while the edge has shown no channel within the caller's scope.
    detail: Option<EdgeDetail>,
    /// Whether the edge has got in since a relay last turned it away.
    is_back: bool,
    filter: Filter,
    /// Whether `filter` has taken any of the entries.
    is_wanted: bool,
}

/// What a search asks of an edge. A single entry must meet all of it, just as in the list of one channel's edges.
#[derive(Clone, Default)]
struct Filter {
    selection: Selection,
    relay: Option<RelayName>,
    state: Option<EdgeState>,
}

impl Filter {
    /// `state` is `None` for an edge that has only ever been refused.
    fn takes(&self, detail: &EdgeDetail, state: Option<EdgeState>) -> bool {
        self.selection.has(&detail.edge, &detail.labels)
            && self.relay.as_ref().is_none_or(|relay| detail.relay == *relay)
            && (self.state.is_none() || self.state == state)
    }
}

impl Describer {
    fn new(edge: EdgeId, filter: Filter) -> Self {
        Self { edge, after: None, detail: None, is_back: false, filter, is_wanted: false }
    }

    /// Returns false if `budget` ran out before the entries did.
    fn step(&mut self, scope: &Scope, catalog: &Catalog, budget: &mut usize) -> bool {
        let ledger = &catalog.context.ledger;
        let edge = ledger.directory().get(&self.edge);
        while let Some((channel, id)) = edge.as_ref().and_then(|edge| edge.next_entry(self.after.as_ref())) {
            if *budget == 0 {
                return false;
            }
            *budget = budget.saturating_sub(IDS_PER_ENTRY);
            self.after = Some(channel.clone());
            if scope.covers(channel)
                && let Some(channel_ledger) = ledger.channel(channel)
                && let Some(entry) = channel_ledger.entries().get(id)
            {
                self.add(channel, entry, catalog);
            }
        }
        self.add_refusal(scope, catalog);
        true
    }

    /// Adds why a relay has lately turned the edge away. That is all that is known of one that has never got in.
    fn add_refusal(&mut self, scope: &Scope, catalog: &Catalog) {
        if self.is_back {
            return;
        }
        let context = catalog.context;
        let Some(lockout) = context.lockouts.recent().of(&self.edge, context.now.wall_ms()) else { return };
        let refusal = lockout.describe();
        let site = lockout.relay();
        let is_in_scope = match &refusal.channel {
            Some(channel) => scope.covers(channel),
            None => self.detail.is_some() || scope.is_whole(),
        };
        if !is_in_scope {
            return;
        }
        let detail = self.detail.get_or_insert_with(|| {
            EdgeDetail::new(
                self.edge.clone(),
                site.region.clone(),
                site.name.clone(),
                Profile::default(),
                refusal.at,
            )
        });
        detail.refusal = Some(refusal);
        self.is_wanted |= detail.channels.is_empty() && self.filter.takes(detail, None);
    }

    /// Adds the edge's entry in one channel.
    ///
    /// Entries may disagree on the edge's relay, release and so on. Those fields come from the best entry: one that
    /// the filter takes, then one that is online, then the one with the latest contact.
    fn add(&mut self, channel: &ChannelName, entry: Entry, catalog: &Catalog) {
        let context = catalog.context;
        let online = entry.standing.is_online();
        let site = &context.relays.sites()[entry.standing.relay];
        let last_contact = if online { context.now.wall_ms() } else { entry.last_contact() };
        let mut detail = EdgeDetail {
            online,
            duplicate: context.ledger.shared_ids().contains(&self.edge),
            ..EdgeDetail::new(
                self.edge.clone(),
                site.region.clone(),
                site.name.clone(),
                entry.profile().clone(),
                last_contact.into(),
            )
        };
        if let Some(lockout) = context.lockouts.recent().of(&self.edge, context.now.wall_ms()) {
            self.is_back |= lockout.keeps_from(channel) && (online || lockout.ended_by(entry.last_contact()));
        }

        let log = catalog.channels.get(channel).map(|channel| channel.log().durable());
        let target = log.map(|log| log.newest_target()).filter(|target| !target.version.is_zero());
        let state = target.map_or(EdgeState::Idle, |target| entry.judge(target).state);
        let is_wanted = self.filter.takes(&detail, Some(state));
        if let Some(earlier) = self.detail.take() {
            let earlier_rank = (self.is_wanted, earlier.online, earlier.last_contact);
            let rank = (is_wanted, online, detail.last_contact);
            detail = if earlier_rank > rank { merge(earlier, detail) } else { merge(detail, earlier) };
        }
        self.is_wanted |= is_wanted;

        let applied = entry.standing.answers.applied();
        detail.channels.push(EdgeChannel {
            channel: channel.clone(),
            version: log.map(|log| log.head.version()).unwrap_or_default(),
            state,
            labels: entry.labels().clone(),
            applied_version: applied,
            applied_digest: log
                .and_then(|log| log.history.summary(applied))
                .map(|summary| summary.position.digest),
            reason: target.and_then(|target| entry.reason(target)).map(str::to_owned),
            result: target.and_then(|target| entry.result(target)).map(str::to_owned),
            acked_at: entry.acked_at().map(Into::into),
        });
        self.detail = Some(detail);
    }
}

/// Joins what two entries say of an edge. Only one of them has channels so far.
fn merge(mut best: EdgeDetail, other: EdgeDetail) -> EdgeDetail {
    best.online |= other.online;
    best.last_contact = best.last_contact.max(other.last_contact);
    // Two programs with one id may give different labels, and the edge shows all of those. The limit keeps this
    // cheap for an edge that has other labels on each of many channels.
    if best.labels.len() < MAX_LABELS {
        best.labels = other.labels.overridden_by(&best.labels);
    }
    if best.channels.is_empty() {
        best.channels = other.channels;
    }
    best
}

fn show_edge(scope: Scope, id: EdgeId) -> Listing<EdgeDetail> {
    let mut describer = Describer::new(id, Filter::default());
    Box::new(move |catalog| {
        let mut budget = catalog.context.settings.slice_edges;
        if !describer.step(&scope, catalog, &mut budget) {
            return None;
        }
        let unknown = format!("the center knows no edge {}", describer.edge);
        Some(describer.detail.take().ok_or_else(|| Refusal::new(ErrorCode::NotFound, unknown)))
    })
}

fn search_edges(scope: Scope, query: EdgeSearchQuery) -> Listing<EdgeSearch> {
    let EdgeSearchQuery { search, online, state, relay, label, edge, duplicate, refused, mut after, limit } =
        query;
    let filter = Filter { selection: Selection::new(&label, &edge), relay, state };
    let search = Search::new(search.as_deref());
    let mut found = Vec::new();
    // The edge that is being described, which may take more than one slice.
    let mut current: Option<Describer> = None;
    Box::new(move |catalog| {
        let ledger = &catalog.context.ledger;
        let mut budget = catalog.context.settings.slice_edges;
        let mut ids: Box<dyn Iterator<Item = &EdgeId>> = if refused {
            Box::new(catalog.context.lockouts.recent().ids_after(after.clone()))
        } else {
            Box::new(ledger.directory().ids_after(after.as_ref()))
        };
        loop {
            if let Some(mut describer) = current.take() {
                if !describer.step(&scope, catalog, &mut budget) {
                    current = Some(describer);
                    return None;
                }
                if describer.is_wanted
                    && let Some(detail) = describer.detail
                    && (!refused || detail.refusal.is_some())
                    && online.is_none_or(|online| detail.online == online)
                {
                    found.push(detail);
                }
            }
            if budget == 0 {
                return None;
            }
            budget -= 1;
            // One row more than a page shows that another page follows.
            if found.len() > page_rows(limit) {
                break;
            }
            let Some(id) = ids.next() else { break };
            after = Some(id.clone());
            if search.finds(id.as_str()) && (!duplicate || ledger.shared_ids().contains(id)) {
                current = Some(Describer::new(id.clone(), filter.clone()));
            }
        }
        let Page { rows, next } = page(found.drain(..), limit, |detail| detail.edge.clone());
        Some(Ok(EdgeSearch { edges: rows, next }))
    })
}
