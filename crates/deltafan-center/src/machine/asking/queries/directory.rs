//! Edges by id, each with its place in all its channels.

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

/// Describing an entry costs about as much as passing over this many ids.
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

/// Gathers one edge's entries, of which there may be one for every channel.
struct Describer {
    edge: EdgeId,
    after: Option<ChannelName>,
    /// `None` while the edge has shown no channel within the caller's scope.
    detail: Option<EdgeDetail>,
    /// Whether it has got in since it was last turned away.
    is_back: bool,
    filter: Filter,
    /// Whether `filter` takes the entry that `detail` has its own fields from.
    is_wanted: bool,
}

/// What a search asks of an edge. One entry must meet all of it, as in the list of that entry's channel.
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
            (*budget, self.after) = (budget.saturating_sub(IDS_PER_ENTRY), Some(channel.clone()));
            if let Some(entry) =
                ledger.channel(channel).filter(|_| scope.covers(channel)).and_then(|it| it.entries().get(id))
            {
                self.add(channel, entry, catalog);
            }
        }
        self.add_refusal(scope, catalog);
        true
    }

    /// An edge that has never got in is known by this alone.
    fn add_refusal(&mut self, scope: &Scope, Catalog { context, .. }: &Catalog) {
        let lockout =
            context.lockouts.recent().of(&self.edge, context.now.wall_ms()).filter(|_| !self.is_back);
        let Some((refusal, site)) = lockout.map(|it| (it.describe(), it.relay())) else { return };
        if !refusal.channel.as_ref().map_or(self.detail.is_some() || scope.is_whole(), |it| scope.covers(it))
        {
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

    /// The edge's own fields are those of the entry that the filter takes and has the latest contact. Two programs
    /// with one id may give different labels, and the edge has all of those.
    fn add(&mut self, channel: &ChannelName, entry: Entry, catalog: &Catalog) {
        let (context, online) = (catalog.context, entry.standing.is_online());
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
        let (now, lockouts) = (context.now.wall_ms(), context.lockouts.recent());
        self.is_back |= lockouts
            .of(&self.edge, now)
            .is_some_and(|it| it.keeps_from(channel) && (online || it.ended_by(entry.last_contact())));

        let log = catalog.channels.get(channel).map(|channel| channel.log().durable());
        let target = log.map(|log| log.newest_target()).filter(|target| !target.version.is_zero());
        let state = target.map_or(EdgeState::Idle, |target| entry.judge(target).state);
        let is_wanted = self.filter.takes(&detail, Some(state));
        if let Some(mut other) = self.detail.take() {
            if (self.is_wanted, other.online, other.last_contact.0)
                > (is_wanted, online, detail.last_contact.0)
            {
                std::mem::swap(&mut detail, &mut other);
            }
            detail.online |= other.online;
            detail.last_contact.0 = detail.last_contact.0.max(other.last_contact.0);
            // The bound keeps an edge with other labels on each of many channels cheap.
            if detail.labels.len() < MAX_LABELS {
                detail.labels = other.labels.overridden_by(&detail.labels);
            }
            if detail.channels.is_empty() {
                detail.channels = other.channels;
            }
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

fn show_edge(scope: Scope, id: EdgeId) -> Listing<EdgeDetail> {
    let mut describer = Describer::new(id, Filter::default());
    Box::new(move |catalog| {
        let mut budget = catalog.context.settings.slice_edges;
        let detail = describer.step(&scope, catalog, &mut budget).then(|| describer.detail.take())?;
        let unknown =
            || Refusal::new(ErrorCode::NotFound, format!("the center knows no edge {}", describer.edge));
        Some(detail.ok_or_else(unknown))
    })
}

fn search_edges(scope: Scope, query: EdgeSearchQuery) -> Listing<EdgeSearch> {
    let EdgeSearchQuery { search, online, state, relay, label, edge, duplicate, refused, mut after, limit } =
        query;
    let filter = Filter { selection: Selection::new(&label, &edge), relay, state };
    let (search, mut rows, mut current) = (Search::new(search.as_deref()), Vec::new(), None::<Describer>);
    Box::new(move |catalog| {
        let (ledger, mut budget) = (&catalog.context.ledger, catalog.context.settings.slice_edges);
        let mut ids: Box<dyn Iterator<Item = &EdgeId>> = if refused {
            Box::new(catalog.context.lockouts.recent().ids_after(after.clone()))
        } else {
            Box::new(ledger.directory().ids_after(after.as_ref()))
        };
        let is_wanted = |it: &EdgeDetail| {
            (!refused || it.refusal.is_some()) && online.is_none_or(|online| it.online == online)
        };
        loop {
            if let Some(describer) = &mut current {
                describer.step(&scope, catalog, &mut budget).then_some(())?;
                rows.extend(
                    current.take().filter(|it| it.is_wanted).and_then(|it| it.detail).filter(is_wanted),
                );
            }
            budget = budget.checked_sub(1)?;
            let Some(id) = ids.next().filter(|_| rows.len() <= page_rows(limit)) else { break };
            after = Some(id.clone());
            if search.finds(id.as_str()) && (!duplicate || ledger.shared_ids().contains(id)) {
                current = Some(Describer::new(id.clone(), filter.clone()));
            }
        }
        let Page { rows: edges, next } = page(rows.drain(..), limit, |detail| detail.edge.clone());
        Some(Ok(EdgeSearch { edges, next }))
    })
}
