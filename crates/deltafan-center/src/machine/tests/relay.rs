//! The simplest relay that the center can talk to. It shares no code with the real one.

use std::collections::{BTreeMap, BTreeSet};

use deltafan_core::{Admission, ChannelName, Content, Labels, Presence, SignedPosition};
use deltafan_link::{Down, Follow, Transfer};

use crate::machine::LinkId;

/// One version that the relay holds.
#[derive(Clone)]
pub(super) struct Held {
    pub(super) signed: SignedPosition,
    pub(super) content: Content,
}

#[derive(Clone)]
pub(super) struct Candidate {
    held: Held,
    admission: Admission,
}

/// The relay's copy of one channel.
#[derive(Clone, Default)]
pub(super) struct ChannelCopy {
    pub(super) stable: Option<Held>,
    pub(super) candidate: Option<Candidate>,
    pub(super) safeguards: Option<bytes::Bytes>,
}

#[derive(Clone)]
pub(super) struct Edge {
    pub(super) id: String,
    pub(super) labels: Labels,
}

pub(super) struct Relay {
    pub(super) link: LinkId,
    pub(super) region: String,
    pub(super) token: &'static str,
    /// The token of the edges that it announces next.
    pub(super) edge_token: Option<&'static str>,
    /// The presence of all its edges.
    pub(super) presence: Presence,
    pub(super) copies: BTreeMap<ChannelName, ChannelCopy>,
    /// The edges of the bench's one channel, by slot.
    pub(super) edges: Vec<Edge>,
    pub(super) online: BTreeSet<u32>,
    pub(super) mark: u64,
    pub(super) sequence: u64,
    /// Every message that the center has sent on the present link.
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

    /// The message with which the relay begins to follow a channel.
    pub(super) fn follow(&self, channel: &ChannelName) -> Follow {
        let copy = self.copies.get(channel).cloned().unwrap_or_default();
        Follow {
            channel: channel.clone(),
            confirms: false,
            stable: copy.stable.map(|held| held.signed),
            candidate: copy.candidate.map(|candidate| candidate.held.signed),
            snapshot: false,
            token: None,
            safeguards: copy.safeguards,
        }
    }

    /// The message with which the relay confirms a transfer.
    pub(super) fn confirmation(&self, channel: &ChannelName) -> Follow {
        Follow { confirms: true, safeguards: None, ..self.follow(channel) }
    }

    /// Applies a transfer. It must start from a version that is held, give the right digest, and not go back
    /// to an older version.
    pub(super) fn take(&mut self, transfer: Transfer) {
        let copy = self.copies.entry(transfer.channel).or_default();
        copy.safeguards = transfer.safeguards;
        let held_candidate = copy.candidate.take().map(|candidate| candidate.held);
        let Some(signed) = transfer.stable else { return assert!(copy.stable.is_none()) };
        let mut held = copy.stable.iter().chain(&held_candidate);
        let base = match held.find(|held| held.signed.position.version == transfer.from) {
            Some(held) => held.content.clone(),
            None if transfer.from.is_zero() => Content::default(),
            None => panic!("a transfer from {}, which the relay does not hold", transfer.from),
        };
        let content = apply(&base, &transfer.changes, signed.position.digest);
        assert!(copy.stable.iter().all(|old| old.signed.position.version <= signed.position.version));
        copy.candidate = transfer.candidate.map(|candidate| {
            let position = candidate.position.position;
            let content = match held_candidate {
                Some(held) if held.signed.position == position => held.content,
                _ => apply(&content, &candidate.changes, position.digest),
            };
            assert_eq!(content.digest(), position.digest);
            Candidate { held: Held { signed: candidate.position, content }, admission: candidate.admission }
        });
        copy.stable = Some(Held { signed, content });
    }

    pub(super) fn transfers(&self) -> Vec<&Transfer> {
        self.heard
            .iter()
            .filter_map(|down| if let Down::Transfer(it) = down { Some(it) } else { None })
            .collect()
    }

    /// The slots of each probe that the center has asked for.
    pub(super) fn probed(&self) -> Vec<Vec<u32>> {
        let slots = |down: &Down| {
            if let Down::Probe { slots, .. } = down { Some(slots.iter().collect()) } else { None }
        };
        self.heard.iter().filter_map(slots).collect()
    }

    /// The online slots that the rollout's rule admits to the candidate.
    pub(super) fn admitted(&self, channel: &ChannelName) -> Vec<u32> {
        let Some(Candidate { held, admission }) =
            self.copies.get(channel).and_then(|copy| copy.candidate.as_ref())
        else {
            return Vec::new();
        };
        let admits = |slot: &u32| {
            let Edge { id, labels } = &self.edges[*slot as usize];
            admission.admits(
                channel,
                held.signed.position.version,
                &id.parse().unwrap(),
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
