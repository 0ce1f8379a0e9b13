//! The least relay that the center can talk to. It shares no code with the real one.

use std::collections::{BTreeMap, BTreeSet};

use deltafan_core::{Admission, ChannelName, Content, Labels, Presence, SignedPosition};
use deltafan_link::{Down, Follow, Transfer};

use crate::machine::LinkId;

#[derive(Clone, Default)]
pub(super) struct Copy {
    pub(super) stable: Option<(SignedPosition, Content)>,
    pub(super) candidate: Option<(SignedPosition, Content, Admission)>,
    pub(super) safeguards: Option<bytes::Bytes>,
}

pub(super) struct Relay {
    pub(super) link: LinkId,
    pub(super) region: String,
    pub(super) token: &'static str,
    /// The token of the edges that it announces next.
    pub(super) edge_token: Option<&'static str>,
    /// The presence of all its edges.
    pub(super) presence: Presence,
    pub(super) copies: BTreeMap<ChannelName, Copy>,
    /// The edges of the bench's one channel, by slot.
    pub(super) edges: Vec<(String, Labels)>,
    pub(super) online: BTreeSet<u32>,
    pub(super) mark: u64,
    pub(super) sequence: u64,
    pub(super) heard: Vec<Down>,
    /// Transfers are confirmed only while this is true.
    pub(super) confirms: bool,
}

impl Relay {
    pub(super) fn new(region: &str) -> Self {
        Self {
            link: LinkId(0),
            region: region.to_owned(),
            token: "relays",
            edge_token: None,
            presence: Presence::Steady,
            copies: BTreeMap::new(),
            edges: Vec::new(),
            online: BTreeSet::new(),
            mark: 0,
            sequence: 0,
            heard: Vec::new(),
            confirms: true,
        }
    }

    pub(super) fn follow(&self, channel: &ChannelName, confirms: bool) -> Follow {
        let copy = self.copies.get(channel).cloned().unwrap_or_default();
        Follow {
            channel: channel.clone(),
            confirms,
            stable: copy.stable.map(|(signed, _)| signed),
            candidate: copy.candidate.map(|(signed, _, _)| signed),
            snapshot: false,
            token: None,
            safeguards: copy.safeguards.filter(|_| !confirms),
        }
    }

    /// Panics unless the transfer starts from what is held, comes out, and does not go back.
    pub(super) fn take(&mut self, transfer: Transfer) {
        let copy = self.copies.entry(transfer.channel).or_default();
        copy.safeguards = transfer.safeguards;
        let held_candidate = copy.candidate.take().map(|(signed, content, _)| (signed, content));
        let Some(signed) = transfer.stable else { return assert!(copy.stable.is_none()) };
        let mut held = copy.stable.iter().chain(&held_candidate);
        let base = match held.find(|(signed, _)| signed.position.version == transfer.from) {
            Some((_, content)) => content.clone(),
            None if transfer.from.is_zero() => Content::default(),
            None => panic!("a transfer from {}, which the relay does not hold", transfer.from),
        };
        let content = apply(&base, &transfer.changes, signed.position.digest);
        assert!(copy.stable.iter().all(|(old, _)| old.position.version <= signed.position.version));
        copy.candidate = transfer.candidate.map(|candidate| {
            let known = held_candidate.filter(|(signed, _)| signed.position == candidate.position.position);
            let content = known.map_or_else(
                || apply(&content, &candidate.changes, candidate.position.position.digest),
                |(_, content)| content,
            );
            assert_eq!(content.digest(), candidate.position.position.digest);
            (candidate.position, content, candidate.admission)
        });
        copy.stable = Some((signed, content));
    }

    pub(super) fn transfers(&self) -> Vec<&Transfer> {
        self.heard
            .iter()
            .filter_map(|down| if let Down::Transfer(it) = down { Some(it) } else { None })
            .collect()
    }

    pub(super) fn probed(&self) -> Vec<Vec<u32>> {
        let slots = |down: &Down| {
            if let Down::Probe { slots, .. } = down { Some(slots.iter().collect()) } else { None }
        };
        self.heard.iter().filter_map(slots).collect()
    }

    /// The online slots that the rule in hand admits to the candidate.
    pub(super) fn admitted(&self, channel: &ChannelName) -> Vec<u32> {
        let Some((signed, _, rule)) = self.copies.get(channel).and_then(|copy| copy.candidate.as_ref())
        else {
            return Vec::new();
        };
        let admits = |slot: &u32| {
            let (edge, labels) = &self.edges[*slot as usize];
            rule.admits(
                channel,
                signed.position.version,
                &edge.parse().unwrap(),
                labels,
                &self.region.parse().unwrap(),
            )
        };
        self.online.iter().copied().filter(admits).collect()
    }
}

pub(super) fn apply(
    base: &Content,
    changes: &deltafan_core::Changes,
    digest: deltafan_core::Digest,
) -> Content {
    changes.apply_names(base, digest, usize::MAX).unwrap().try_into().unwrap()
}
