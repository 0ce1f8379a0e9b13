//! Random events, checked against models that share no code with the center.

use std::collections::{BTreeMap, BTreeSet};

use deltafan_api::{EdgeState, EdgesQuery, PublishRequest, RollbackRequest, RolloutState};
use deltafan_core::Change;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::bench::*;
use super::rollouts::{plan, rollout, with_plan};
use crate::machine::*;

fn seeded() -> ProptestConfig {
    ProptestConfig {
        cases: 48,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

#[derive(Debug, Clone)]
enum StoreEvent {
    Publish(u8, Option<u8>),
    RollBack,
    Delete,
    Commit { succeeds: bool },
    Job,
    Crash { commit_landed: bool },
    Reconnect,
}

fn store_event() -> impl Strategy<Value = StoreEvent> {
    prop_oneof![
        10 => (0..4_u8, proptest::option::of(0..4_u8)).prop_map(|(key, value)| StoreEvent::Publish(key, value)),
        2 => Just(StoreEvent::RollBack),
        1 => Just(StoreEvent::Delete),
        12 => proptest::bool::weighted(0.85).prop_map(|succeeds| StoreEvent::Commit { succeeds }),
        4 => Just(StoreEvent::Job),
        1 => any::<bool>().prop_map(|commit_landed| StoreEvent::Crash { commit_landed }),
        1 => Just(StoreEvent::Reconnect),
    ]
}

#[derive(Debug, Clone)]
enum FleetEvent {
    Publish,
    Join(usize, u32),
    Leave(usize, u32),
    /// The slots whose bits are set in `slots` answer the version that is `behind` the newest.
    Answer {
        relay: usize,
        slots: u16,
        behind: u64,
        is_ack: bool,
    },
    Restart,
}

const EDGES: u32 = 16;

fn fleet_event() -> impl Strategy<Value = FleetEvent> {
    prop_oneof![
        3 => Just(FleetEvent::Publish),
        4 => (0..2_usize, 0..EDGES).prop_map(|(relay, slot)| FleetEvent::Join(relay, slot)),
        4 => (0..2_usize, 0..EDGES).prop_map(|(relay, slot)| FleetEvent::Leave(relay, slot)),
        10 => (0..2_usize, any::<u16>(), 0..2_u64, proptest::bool::weighted(0.7))
            .prop_map(|(relay, slots, behind, is_ack)| FleetEvent::Answer { relay, slots, behind, is_ack }),
        1 => Just(FleetEvent::Restart),
    ]
}

/// Two relays that can each carry any of the edges, all of which start on the first.
fn fleet_on_two_relays() -> Bench {
    let mut bench = Bench::with(Settings { slice_edges: 3, ..Settings::default() }).and_fleet(EDGES);
    bench.add_relay("us");
    bench.relays[1].edges = bench.relays[RELAY].edges.clone();
    bench
}

fn restart_with_relays(bench: &mut Bench) {
    bench.restart();
    for relay in 0..bench.relays.len() {
        bench.connect(relay);
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_version_that_a_reply_named_is_never_lost_or_reused_and_the_relay_converges(events in vec(store_event(), 0..120)) {
        let mut bench = Bench::with(Settings { history_versions: 5, slice_edges: 1, ..Settings::default() });
        bench.add_relay("eu");
        bench.holds_commits = true;
        bench.holds_jobs = true;
        let mut digests = BTreeMap::new();
        let mut created = BTreeSet::new();
        for event in events {
            match event {
                StoreEvent::Publish(key, value) => {
                    let change = Change { key: key.to_string().parse().unwrap(), value: value.map(|it| vec![it].into()) };
                    bench.start_write(Write::publish(PublishRequest { changes: vec![change], ..Default::default() }));
                }
                StoreEvent::RollBack => drop(bench.start_write(Write::roll_back(RollbackRequest::default()))),
                StoreEvent::Delete => drop(bench.start_write(Write::delete())),
                StoreEvent::Commit { succeeds } if !bench.commits.is_empty() => {
                    bench.store_is_down = !succeeds;
                    bench.finish_commit();
                }
                StoreEvent::Job if !bench.jobs.is_empty() => bench.finish_job(),
                StoreEvent::Crash { commit_landed } => {
                    for (_, batch) in bench.commits.iter().filter(|_| commit_landed) {
                        bench.rows.apply(batch);
                    }
                    restart_with_relays(&mut bench);
                }
                StoreEvent::Reconnect => bench.connect(RELAY),
                _ => {}
            }
            bench.run();
            for response in std::mem::take(&mut bench.responses).into_values().filter(Result::is_ok) {
                let published = reply!(Published, response);
                prop_assert_eq!(*digests.entry(published.version).or_insert(published.digest), published.digest);
                prop_assert!(!published.created || created.insert(published.version));
            }
            let (stored, _) = load(&bench.rows, &bench.settings, bench.now).unwrap();
            let durable = stored.channels().get(&channel()).map_or(v(0), |it| it.log().record().position.version);
            prop_assert!(digests.keys().all(|replied| *replied <= durable));
            prop_assert!(bench.relays[RELAY].copies[&channel()].stable.iter().all(|held| held.signed.position.version <= durable));
        }

        bench.holds_commits = false;
        bench.holds_jobs = false;
        bench.store_is_down = false;
        bench.run();
        let newest = bench.put("last", "word");
        let served = bench.served(RELAY);
        prop_assert_eq!(served.version, newest);
        prop_assert_eq!(Some(served.content.digest()), bench.info().digest);
        for (version, digest) in digests.into_iter().filter(|(version, _)| !version.is_zero()) {
            let query = deltafan_api::KeysQuery { version: Some(version), ..Default::default() };
            match bench.read(Read::keys(query)) {
                Ok(reply) => prop_assert_eq!(reply!(KeyList, Ok(reply)).digest, digest),
                Err(_) => prop_assert!(bench.center.channels().get(&channel()).unwrap().log().durable().history.summary(version).is_none()),
            }
        }
    }

    #[test]
    fn counts_reasons_and_lists_agree_with_a_plain_record_of_each_edge(events in vec(fleet_event(), 0..60)) {
        let mut bench = fleet_on_two_relays();
        let mut newest = 1;
        let mut acks = vec![BTreeSet::from([1]); EDGES as usize];
        let mut nacks = vec![BTreeSet::new(); EDGES as usize];
        for event in events {
            match event {
                FleetEvent::Publish => newest = bench.put("a", &format!("after {newest}")),
                FleetEvent::Join(relay, slot) => bench.rejoin(relay, [slot]),
                FleetEvent::Leave(relay, slot) => bench.leave(relay, [slot]),
                FleetEvent::Answer { relay, slots, behind, is_ack } => {
                    let version = (newest - behind).max(1);
                    let slots: Vec<u32> = bench.relays[relay].online.iter().copied().filter(|slot| slots >> slot & 1 == 1).collect();
                    for slot in &slots {
                        let said = if is_ack { &mut acks } else { &mut nacks };
                        said[*slot as usize].insert(version);
                    }
                    if is_ack { bench.ack(relay, version, slots) } else { bench.nack(relay, version, &format!("via {relay}"), slots) }
                }
                FleetEvent::Restart => {
                    bench.pass(bench.settings.ledger_delay);
                    restart_with_relays(&mut bench);
                }
            }

            let rows = reply!(EdgeList, bench.read(Read::edges(EdgesQuery::default()))).edges;
            let mut tally = BTreeMap::new();
            for slot in 0..EDGES {
                let expected = if nacks[slot as usize].contains(&newest) {
                    EdgeState::Failed
                } else if acks[slot as usize].contains(&newest) {
                    EdgeState::Acked
                } else if bench.relays.iter().any(|relay| relay.online.contains(&slot)) {
                    EdgeState::Pending
                } else {
                    EdgeState::Offline
                };
                let row = rows.iter().find(|row| row.edge.as_str() == format!("e{slot}")).unwrap();
                prop_assert_eq!(row.state, expected);
                *tally.entry(expected).or_insert(0) += 1;
            }
            let modelled = |state| tally.get(&state).copied().unwrap_or(0);
            let counts = bench.counts();
            prop_assert_eq!(counts.acked, modelled(EdgeState::Acked));
            prop_assert_eq!(counts.failed, modelled(EdgeState::Failed));
            prop_assert_eq!(counts.pending, modelled(EdgeState::Pending));
            prop_assert_eq!(counts.offline, modelled(EdgeState::Offline));
            let with_a_reason: u64 = bench.status_of(newest).reasons.iter().map(|it| it.count).sum();
            prop_assert_eq!(with_a_reason, modelled(EdgeState::Failed));
            let online: BTreeSet<_> = bench.relays.iter().flat_map(|relay| &relay.online).collect();
            prop_assert_eq!(bench.center.gauges().edges_online, online.len() as u64);
        }
    }

    #[test]
    fn a_version_that_no_edge_accepts_never_gets_past_its_first_wave(
        share in 1..60_u64,
        events in vec(fleet_event(), 0..40),
    ) {
        let mut bench = fleet_on_two_relays();
        bench.publish(with_plan("bad", plan(&format!("{share}%,80%,100%")))).unwrap();
        let first_wave = bench.relays[RELAY].admitted(&channel());
        prop_assert_eq!(first_wave.len() as u64, (u64::from(EDGES) * share).div_ceil(100));
        let good = content(&[("a", "1")]);
        for event in events {
            match event {
                FleetEvent::Publish => bench.pass(seconds(20)),
                FleetEvent::Join(relay, slot) => bench.rejoin(relay, [slot]),
                FleetEvent::Leave(relay, slot) => bench.leave(relay, [slot]),
                FleetEvent::Answer { relay, slots, is_ack, .. } => {
                    let mut exposed = bench.relays[relay].admitted(&channel());
                    exposed.retain(|slot| slots >> slot & 1 == 1);
                    // An edge that acks hangs before the bake is over, so no ack carries a mark.
                    bench.relays[relay].mark = 0;
                    if is_ack { bench.ack(relay, 2, exposed) } else { bench.nack(relay, 2, "bad", exposed) }
                }
                FleetEvent::Restart => restart_with_relays(&mut bench),
            }
            for relay in 0..2 {
                prop_assert!(bench.relays[relay].admitted(&channel()).iter().all(|slot| first_wave.contains(slot)));
                prop_assert_eq!(&bench.served(relay).content, &good);
            }
        }
        bench.pass(seconds(700));
        prop_assert_eq!(rollout(&mut bench).state, RolloutState::RolledBack);
        for relay in 0..2 {
            prop_assert_eq!(bench.served(relay), Served { version: 3, content: good.clone() });
        }
    }
}
