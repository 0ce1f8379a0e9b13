//! The center and a relay joined in memory by the link's codec. A test plays the edges, moves time and
//! holds messages back.

use std::{cell::RefCell, rc::Rc, sync::Arc, time::Duration};

use deltafan_api::{AuditRequest, Counts, OnFailure, Plan, PublishRequest, StatusQuery, Wave};
use deltafan_center::machine::{Limit, Request, Write, Writer};
use deltafan_core::{
    Change, Digest, Position, SignedPosition, SigningKey, Version,
    protocol::{Answer, Subscribe, ToEdge, Update},
};
use deltafan_link::{Down, Lookup, LookupOutcome, Up};
use deltafan_relay::{
    fanout::{Delivery, Identity, Shard, SubscriberId, SubscriberKind},
    replication::Edition,
};

use super::{STATE, World, name_of, network::Way, relay::LinkMessage};

/// Long enough for a round trip and a report.
const ROUND_MS: u64 = 1000;
/// Long enough for the ledger to be written, or for both ends to notice a cut and link again.
const SETTLE_MS: u64 = 3500;

const ROOMY: Limit = Limit { overall: 100, per_token: 100 };

struct Pair(World);

impl Pair {
    fn new() -> Self {
        Self::with(1, ROOMY)
    }

    /// Each relay has one shard and no history, and follows only what its edges ask for.
    fn with(relays: usize, max_channels: Limit) -> Self {
        let mut world = World::new(0);
        world.center.settings.history_versions = 2;
        world.center.settings.max_channels = max_channels;
        world.link_log = Some(Vec::new());
        world.relays.truncate(relays);
        world.start_center();
        for relay in 0..relays {
            let node = &mut world.relays[relay];
            (node.hello.shards, node.hello.warm, node.history_versions) = (1, Vec::new(), 0);
            world.start_relay(relay);
        }
        world.pass(ROUND_MS);
        Self(world)
    }

    fn start_call<Body: 'static>(&mut self, request: Request<Body>) -> Rc<RefCell<Option<Body>>> {
        let reply = Rc::new(RefCell::new(None));
        let filled = Rc::clone(&reply);
        self.0.call(request, move |_, response| *filled.borrow_mut() = Some(response.unwrap().unwrap()));
        self.0.pass(ROUND_MS);
        reply
    }

    fn call<Body: 'static>(&mut self, request: Request<Body>) -> Body {
        self.start_call(request).take().expect("the center did not reply")
    }

    /// Sets `key` to a value that is larger than any difference that removes it.
    fn publish(&mut self, key: &str, rollout: Option<Plan>) -> Position {
        let changes = vec![Change::put(key.parse().unwrap(), key.repeat(1000))];
        let write = Write::publish(PublishRequest { changes, rollout, ..PublishRequest::default() });
        let published = self.call(Request::write(name_of(STATE), Writer::default(), write));
        Position { version: published.version, digest: published.digest }
    }

    fn counts(&mut self) -> Counts {
        self.call(Request::status(name_of(STATE), StatusQuery::default())).counts
    }

    fn identity(&self, edge: &str) -> Identity {
        self.0.identity(Some(edge), "env=canary")
    }

    fn shard(&mut self, relay: usize) -> &mut Shard {
        &mut self.0.relays[relay].process.as_mut().unwrap().shards[0]
    }

    fn run_relay(&mut self, relay: usize) {
        self.0.with_relay(relay, |_, _| {});
        self.0.pass(ROUND_MS);
    }

    fn subscribe(&mut self, edge: &str, from: Option<Position>) -> SubscriberId {
        self.connect(edge, SubscriberKind::Stream, self.request(from))
    }

    fn request(&self, from: Option<Position>) -> Subscribe {
        Subscribe {
            channel: name_of(STATE),
            version: from.map_or(Version::ZERO, |from| from.version),
            digest: from.map(|from| from.digest),
            sig: from.map(|from| self.0.key.sign(&name_of(STATE), &from)),
            snapshot: false,
            withdraw: false,
        }
    }

    fn connect(&mut self, edge: &str, kind: SubscriberKind, subscribe: Subscribe) -> SubscriberId {
        let (identity, now) = (self.identity(edge), self.0.now);
        let id = self.shard(0).connect(identity, kind);
        self.shard(0).subscribe(id, subscribe, now);
        self.run_relay(0);
        id
    }

    /// All that the relay has for the subscriber, also after any question to the center.
    fn deliveries(&mut self, id: SubscriberId) -> Vec<Delivery> {
        let mut deliveries = Vec::new();
        for _ in 0..2 {
            let now = self.0.now;
            deliveries.extend(std::iter::from_fn(|| self.shard(0).next_delivery(id, now)));
            self.run_relay(0);
        }
        deliveries
    }

    fn next_update(&mut self, id: SubscriberId) -> Update {
        let update = self.deliveries(id).into_iter().find_map(|delivery| match delivery {
            Delivery::Update(difference) => Some(difference.to_update()),
            Delivery::Notice(_) => None,
        });
        update.expect("no update came")
    }

    fn ack(&mut self, edge: &str, version: Version) {
        let (identity, now) = (self.identity(edge), self.0.now);
        self.shard(0).answer(&identity, &name_of(STATE), Answer::ack(version), now).unwrap();
        self.run_relay(0);
    }

    /// What is sent that way from now on arrives only after `span_ms`.
    fn hold(&mut self, way: Way, span_ms: u64) {
        self.0.stall(self.0.link_of(0).unwrap(), way, self.0.now + Duration::from_millis(span_ms));
    }

    /// Loses what is in flight. The relay cannot link again for `span_ms`.
    fn cut(&mut self, span_ms: u64) {
        self.0.relays[0].cut_off_until = Some(self.0.now + Duration::from_millis(span_ms));
        self.0.break_link(self.0.link_of(0).unwrap());
    }

    /// What the relay has sent and heard since the last call, in its own order.
    fn messages(&mut self) -> Vec<LinkMessage> {
        self.0.link_log.replace(Vec::new()).unwrap()
    }

    fn look_up(&mut self, version: Version, signed: Option<SignedPosition>) -> LookupOutcome {
        let lookup = Lookup { channel: name_of(STATE), version, signed, base: 1.into() };
        self.0.send_up(self.0.link_of(0).unwrap(), Up::Lookup(lookup));
        self.0.pass(ROUND_MS);
        let outcome = self.messages().into_iter().find_map(|message| match message {
            LinkMessage::Down(Down::LookedUp { outcome, .. }) => Some(outcome),
            _ => None,
        });
        outcome.expect("the center did not reply")
    }
}

#[test]
fn version_goes_down_and_its_ack_comes_up() {
    let mut pair = Pair::new();
    let edge = pair.subscribe("a", None);
    let published = pair.publish("k", None);
    assert_eq!(pair.next_update(edge).position(), published);
    assert!(matches!(pair.counts(), Counts { total: 1, pending: 1, .. }));
    pair.ack("a", published.version);
    assert!(matches!(pair.counts(), Counts { total: 1, acked: 1, .. }));
}

#[test]
fn new_link_announces_every_edge_but_repeats_only_unsettled_answers() {
    let mut pair = Pair::new();
    let version = pair.publish("k", None).version;
    for edge in ["settled", "unsettled"] {
        let id = pair.subscribe(edge, None);
        pair.next_update(id);
    }
    pair.ack("settled", version);
    pair.0.pass(SETTLE_MS);
    pair.hold(Way::Up, 60_000);
    pair.ack("unsettled", version);
    assert_eq!(pair.counts().acked, 1);

    pair.messages();
    pair.cut(0);
    pair.0.pass(SETTLE_MS);
    let reports = pair.messages().into_iter().flat_map(|message| match message {
        LinkMessage::Up(Up::Report(report)) => report.channels,
        _ => Vec::new(),
    });
    let (announced, acked): (Vec<_>, Vec<_>) = reports.map(|report| (report.announced, report.acked)).unzip();
    let (announced, acked) = (announced.concat(), acked.concat());
    let is_repeated = |slot| acked.iter().any(|line| line.slots.contains(slot));
    let mut repeated: Vec<_> = announced.iter().map(|it| (it.edge.as_str(), is_repeated(it.slot))).collect();
    repeated.sort_unstable();
    assert_eq!(repeated, [("settled", false), ("unsettled", true)]);
    assert_eq!(pair.counts().acked, 2);
}

#[test]
fn exchange_ends_when_unfollow_crosses_the_transfer_of_an_unpublished_channel() {
    let mut pair = Pair::new();
    let edge = pair.subscribe("a", None);
    pair.messages();
    pair.cut(0);
    let has_followed = (0..SETTLE_MS).any(|_| {
        pair.0.pass(1);
        pair.messages().iter().any(|message| matches!(message, LinkMessage::Up(Up::Follow(_))))
    });
    assert!(has_followed, "the relay did not follow the channel on its new link");

    pair.hold(Way::Down, 60_000);
    let now = pair.0.now;
    pair.shard(0).disconnect(edge, now);
    pair.run_relay(0);
    pair.0.pass(60_000);
    let messages = pair.messages();
    let unfollow = messages.iter().position(|message| matches!(message, LinkMessage::Up(Up::Unfollow(_))));
    let transfer =
        messages.iter().position(|message| matches!(message, LinkMessage::Down(Down::Transfer(_))));
    assert!(unfollow.is_some() && unfollow < transfer, "they did not cross: {messages:?}");

    pair.0.pass(SETTLE_MS);
    pair.messages();
    pair.0.pass(10 * ROUND_MS);
    assert_eq!(pair.messages(), []);
}

#[test]
fn edge_is_told_when_the_center_declines_a_name_and_gets_it_once_it_is_published() {
    for kind in [SubscriberKind::Stream, SubscriberKind::Pull] {
        let mut pair = Pair::with(1, Limit { overall: 1, per_token: 1 });
        let elsewhere = Subscribe { channel: "elsewhere".parse().unwrap(), ..pair.request(None) };
        pair.connect("a", SubscriberKind::Stream, elsewhere);
        let declined = pair.connect("a", kind, pair.request(None));
        let told = format!("{:?}", pair.deliveries(declined));
        assert!(told.contains("Declined") && told.contains("--max-channels-per-token"), "{told}");
        assert!(!pair.shard(0).has_subscriptions(declined));

        let published = pair.publish("k", None);
        let edge = pair.subscribe("a", None);
        assert_eq!(pair.next_update(edge).position(), published);
    }
}

#[test]
fn lookup_diverges_a_channel_only_with_the_centers_own_signature() {
    let mut pair = Pair::new();
    pair.subscribe("a", None);
    pair.publish("k", None);
    let position = Position { version: Version::MAX, digest: Digest::from_bytes([1; 32]) };
    let sign =
        |key: &SigningKey| SignedPosition::sign(std::slice::from_ref(key), &name_of(STATE), position, false);
    let by_another_key = sign(&SigningKey::from_seed(&[9; 32]));
    let mut mislabelled = by_another_key.clone();
    mislabelled.signatures[0].0 = pair.0.key.update_key();

    for signed in [None, Some(SignedPosition::unsigned(position)), Some(by_another_key), Some(mislabelled)] {
        assert_eq!(pair.look_up(Version::MAX, signed), LookupOutcome::Gone);
    }
    assert_eq!(pair.publish("l", None).version.get(), 2);

    let position = Position { version: 9.into(), ..position };
    let genuine = SignedPosition::sign(std::slice::from_ref(&pair.0.key), &name_of(STATE), position, false);
    assert_eq!(pair.look_up(position.version, Some(genuine)), LookupOutcome::Foreign);
}

#[test]
fn edge_that_resumes_from_a_version_the_relay_never_held_gets_a_delta() {
    let mut pair = Pair::new();
    let (old, new) = (pair.publish("k", None), pair.publish("l", None));
    let edge = pair.subscribe("a", Some(old));
    let update = pair.next_update(edge);
    assert_eq!(
        (update.from, update.position(), update.changes.listed().unwrap().len()),
        (old.version, new, 1)
    );
    assert!(pair.messages().iter().any(|message| matches!(message, LinkMessage::Up(Up::Lookup(_)))));
}

#[test]
fn relay_admits_nobody_to_a_rollout_while_its_link_is_cut() {
    let mut pair = Pair::new();
    let stable = pair.publish("k", None);
    let first = pair.subscribe("first", None);
    let plan = Plan {
        waves: Wave::parse_list("env=canary,100%").unwrap(),
        bake: Duration::ZERO,
        timeout: Duration::from_secs(300),
        gate: 100.0,
        on_failure: OnFailure::Pause,
    };
    let candidate = pair.publish("l", Some(plan));
    assert_eq!(pair.next_update(first).position(), candidate);

    pair.cut(10_000);
    pair.0.pass(SETTLE_MS);
    let second = pair.subscribe("second", None);
    assert_eq!(pair.next_update(second).position(), stable);
    pair.0.pass(10_000);
    assert_eq!(pair.next_update(second).position(), candidate);
}

#[test]
fn audit_report_of_an_old_version_counts_on_a_relay_that_the_edge_does_not_use() {
    let mut pair = Pair::with(2, ROOMY);
    let old = pair.publish("k", None);
    let edge = pair.subscribe("a", None);
    pair.next_update(edge);
    pair.ack("a", old.version);
    for key in ["l", "m", "n", "o"] {
        pair.publish(key, None);
    }

    let request = AuditRequest { timeout: Some(Duration::from_secs(60)) };
    let reply = pair.start_call(Request::audit(name_of(STATE), request));
    let asked = pair.deliveries(edge).into_iter().find_map(|delivery| match delivery {
        Delivery::Notice(notice) => match notice.to_message() {
            ToEdge::Audit { id, .. } => Some(id),
            _ => None,
        },
        Delivery::Update(_) => None,
    });
    let (identity, now) = (pair.identity("a"), pair.0.now);
    pair.shard(1).audited(&identity, &name_of(STATE), asked.unwrap(), old, now).unwrap();
    pair.run_relay(1);
    pair.0.pass(ROUND_MS);
    let reply = reply.take();
    assert!(matches!(&reply, Some(audit) if audit.matched == 1), "{reply:?}");
}

#[test]
fn deletion_in_an_older_cache_gains_its_second_signature_when_the_link_comes_up() {
    let mut pair = Pair::new();
    pair.subscribe("a", None);
    pair.publish("k", None);
    pair.call(Request::write(name_of(STATE), Writer::default(), Write::delete()));
    pair.0.kill_relay(0);
    let view = Arc::make_mut(pair.0.relays[0].disk.as_mut().unwrap().get_mut(&name_of(STATE)).unwrap());
    let cached = view.stable.take().unwrap();
    let signed = SignedPosition { empty_signatures: Vec::new(), ..cached.signed.clone() };
    view.stable =
        Some(Arc::new(Edition::new(name_of(STATE), signed, cached.content.clone(), cached.deleted)));
    pair.0.start_relay(0);
    pair.0.pass(SETTLE_MS);

    let edge = pair.subscribe("b", None);
    let Update { channel, version, deleted, empty_sig, .. } = pair.next_update(edge);
    assert!(deleted && pair.0.key.update_key().verifies_empty(&channel, version, true, &empty_sig.unwrap()));
}
