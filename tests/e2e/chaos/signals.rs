//! `kill -9` and SIGSTOP of the center, relays and agents, while publishes go on.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::time::Duration;

use reqwest::Method;
use serde_json::json;
use tokio::time::{sleep, timeout};

use crate::fleet::*;

const AGENTS: [(&str, &[usize]); 3] = [("edge-0", &[0]), ("edge-1", &[1]), ("edge-2", &[0, 1])];
const PUBLISH_EVERY: Duration = Duration::from_millis(5);
const PUBLISH_TIMEOUT: Duration = Duration::from_secs(2);

/// Publish number N sets the keys `a/N` and `b/N`, and is never retried.
#[derive(Default)]
struct Publisher {
    tried: Cell<u64>,
    version_by_number: RefCell<BTreeMap<u64, u64>>,
    stopping: Cell<bool>,
}

impl Publisher {
    async fn run(&self, api: Http) {
        while !self.stopping.get() {
            let number = self.tried.replace(self.tried.get() + 1);
            let change = |side| json!({"key": format!("{side}/{number}"), "value": number.to_string()});
            let body = json!({"changes": [change("a"), change("b")]}).to_string();
            let call = api.try_send(Method::POST, "/v1/channels/chaos/versions", body);
            if let Ok(Ok(reply)) = timeout(PUBLISH_TIMEOUT, call).await
                && reply.status != 503
            {
                let version = reply.expect(201).json()["version"].as_u64().unwrap();
                self.version_by_number.borrow_mut().insert(number, version);
            }
            sleep(PUBLISH_EVERY).await;
        }
    }

    async fn gets_answers(&self, count: usize) {
        let answered = || self.version_by_number.borrow().len();
        let goal = answered() + count;
        eventually("publishes are answered", async || answered() >= goal).await;
    }
}

struct Scene {
    fleet: Fleet,
    agents: Vec<Process>,
}

impl Scene {
    /// Publishes while `faults` runs, and then checks the outcome.
    async fn survives(faults: impl AsyncFnOnce(&mut Self, &Publisher)) {
        Self::survives_in(Fleet::start(2).await, faults).await;
    }

    async fn survives_in(fleet: Fleet, faults: impl AsyncFnOnce(&mut Self, &Publisher)) {
        let agents = AGENTS.iter().map(|(edge, relays)| fleet.agent(relays, edge, "chaos", &[])).collect();
        let (api, publisher) = (fleet.api(), Publisher::default());
        let mut scene = Self { fleet, agents };
        tokio::join!(publisher.run(api), async {
            scene.fleet.status_becomes("chaos", json!({"total": AGENTS.len()})).await;
            faults(&mut scene, &publisher).await;
            publisher.gets_answers(3).await;
            publisher.stopping.set(true);
        });
        scene.has_lost_nothing(&publisher.version_by_number.take()).await;
    }

    async fn has_lost_nothing(&self, version_by_number: &BTreeMap<u64, u64>) {
        assert!(version_by_number.values().is_sorted_by(|a, b| a < b), "{version_by_number:?}");
        let status = self.fleet.status_becomes("chaos", json!({"acked": 3, "total": 3})).await;
        let content = read_tree(self.fleet.path("edge-0"));
        assert_eq!(content.len() as u64, 2 * status["version"].as_u64().unwrap(), "a publish is half there");
        for (number, side) in version_by_number.keys().flat_map(|number| [(number, "a"), (number, "b")]) {
            let value = content.get(&format!("{side}/{number}"));
            assert_eq!(value, Some(&number.to_string().into_bytes()), "answered publish {number} is lost");
        }
        for (edge, _) in AGENTS {
            assert!(read_tree(self.fleet.path(edge)) == content, "{edge} differs from edge-0");
        }
    }

    /// A dead agent's directory must be one whole version, wherever the kill fell.
    fn assert_whole_version(&self, edge: &str) {
        let content = read_tree(self.fleet.path(edge));
        let side = |prefix| content.iter().filter(|(key, _)| key.starts_with(prefix)).collect::<Vec<_>>();
        let values = |prefix| side(prefix).into_iter().map(|(_, value)| value).collect::<Vec<_>>();
        assert_eq!(values("a/"), values("b/"), "{edge} holds half a publish");
        assert!(
            content.iter().all(|(key, value)| key.as_bytes()[2..] == value[..]),
            "{edge} holds a torn file"
        );
    }
}

#[tokio::test]
async fn center_killed_again_and_again_loses_no_answered_publish() {
    Scene::survives(async |scene, publisher| {
        for answers in [2, 9, 1, 14, 5] {
            publisher.gets_answers(answers).await;
            scene.fleet.center.restart().await;
        }
    })
    .await;
}

#[tokio::test]
async fn killed_relays_and_agents_converge() {
    Scene::survives(async |scene, publisher| {
        for round in 0..6 {
            let (relay, agent) = (round % 2, round % 3);
            scene.fleet.relays[relay].kill();
            publisher.gets_answers(2).await;
            scene.agents[agent].kill();
            scene.assert_whole_version(AGENTS[agent].0);
            scene.fleet.relays[relay].restart().await;
            scene.agents[agent].respawn();
            publisher.gets_answers(3 + round).await;
        }
    })
    .await;
}

#[tokio::test]
async fn whole_fleet_killed_at_once_converges() {
    Scene::survives(async |scene, publisher| {
        publisher.gets_answers(10).await;
        scene.fleet.center.kill();
        scene.fleet.relays.iter_mut().for_each(|relay| relay.kill());
        scene.agents.iter_mut().for_each(Process::respawn);
        for relay in &mut scene.fleet.relays {
            relay.restart().await;
        }
        scene.fleet.center.restart().await;
    })
    .await;
}

#[tokio::test]
async fn center_stopped_until_its_relays_give_up_loses_nothing() {
    Scene::survives(async |scene, publisher| {
        publisher.gets_answers(5).await;
        scene.fleet.center.pause();
        for relay in &scene.fleet.relays {
            relay.metric_becomes("deltafan_relay_center_up", 0.0).await;
        }
        scene.fleet.center.resume();
    })
    .await;
}

#[tokio::test]
async fn stopped_relay_and_agent_hold_up_nobody_and_catch_up() {
    Scene::survives(async |scene, publisher| {
        scene.fleet.relays[0].pause();
        scene.agents[2].pause();
        scene.fleet.center.metric_becomes(r#"deltafan_center_relay_up{relay="relay-0"}"#, 0.0).await;
        publisher.gets_answers(1).await;
        let newest = *publisher.version_by_number.borrow().values().last().unwrap();
        let status = format!("/v1/channels/chaos/status?version={newest}");
        scene.fleet.api().get_until(&status, json!({"acked": 1, "total": 3})).await;
        scene.fleet.relays[0].resume();
        scene.agents[2].resume();
    })
    .await;
}

/// The agents are on two sites. Those hang from a country's relay, the first only through a proxy, and the
/// second from the region when it must.
#[tokio::test]
async fn three_tiers_with_a_hop_through_a_proxy_lose_nothing_whichever_part_is_killed_or_stopped() {
    const COUNTRY: usize = 3;
    const REGION: usize = 2;
    let mut fleet = Fleet::start(2).await;
    fleet.add_below(&[None], &[]).await;
    fleet.add_below(&[Some(REGION)], &[]).await;
    let [country, region] = [COUNTRY, REGION].map(|relay| fleet.link_address(Some(relay)));
    let mut proxy = Tinyproxy::start(&[&country]).await;
    fleet.relays[0].environment.push(("HTTPS_PROXY".into(), proxy.url()));
    for (site, more) in fleet.relays.iter_mut().zip([["--link", "tcp"], ["--center", &region]]) {
        site.kill();
        std::fs::remove_dir_all(site.data_dir()).unwrap();
        let center = site.flags.iter().position(|flag| flag == "--center").unwrap();
        site.flags[center + 1].clone_from(&country);
        site.flags.extend(more.map(str::to_owned));
        site.restart().await;
    }
    Scene::survives_in(fleet, async |Scene { fleet, .. }, publisher| {
        let reaches_all = async |fleet: &Fleet| {
            publisher.gets_answers(2).await;
            let newest = *publisher.version_by_number.borrow().values().last().unwrap();
            eventually("every edge is counted with that version or a later one", async || {
                let list = fleet.api().get("/v1/channels/chaos/edges").await.json();
                (0..AGENTS.len()).all(|edge| list["edges"][edge]["applied_version"].as_u64() >= Some(newest))
            })
            .await;
        };
        assert_eq!(fleet.hangs_from(0, Some(COUNTRY)).await["link"], "tcp");
        assert!(proxy.requests_for(&country) > 0);
        proxy.process.respawn();
        reaches_all(fleet).await;

        fleet.relays[COUNTRY].pause();
        fleet.hangs_from(1, Some(REGION)).await;
        fleet.relays[COUNTRY].resume();
        reaches_all(fleet).await;

        for relay in [REGION, COUNTRY, 0] {
            fleet.relays[relay].restart().await;
            publisher.gets_answers(3).await;
        }
        reaches_all(fleet).await;
        fleet.center.restart().await;
    })
    .await;
}
