//! What an edge does when newer versions come while it fetches the blobs of an update.

use deltafan_core::{
    Change, ChannelName, Manifest, Position, Replica, SigningKey, Value,
    pack::Fetched,
    protocol::Update,
    replica::{Received, Step},
};

/// An edge at version 1, and the versions that have been published. Each has the one key `a`.
struct Bench {
    replica: Replica,
    key: SigningKey,
    /// The value of version `n` is at `n - 1`.
    values: Vec<Value>,
    applied: Vec<u64>,
}

fn channel() -> ChannelName {
    "waf".parse().unwrap()
}

fn large(seed: u8, size_bytes: usize) -> Value {
    bytes::Bytes::from(vec![seed; size_bytes]).into()
}

fn small(text: &'static str) -> Value {
    bytes::Bytes::from(text).into()
}

impl Bench {
    fn new() -> Self {
        let mut bench = Self {
            replica: Replica::new(channel(), None),
            key: SigningKey::from_seed(&[1; 32]),
            values: Vec::new(),
            applied: Vec::new(),
        };
        bench.publish(small("first"));
        bench
    }

    fn publish(&mut self, value: Value) {
        self.values.push(value);
        self.send_from(self.values.len() as u32 - 1);
    }

    fn send_from(&mut self, from: u32) {
        let step = self.replica.receive(self.update_from(from), &self.key.update_key());
        self.follow(step);
    }

    /// The difference to the newest version, in which a large value is only named.
    fn update_from(&self, from: u32) -> Update {
        let value = self.values.last().unwrap();
        let blob = deltafan_core::Blob::new(value.hash(), value.len()).filter(|blob| blob.bytes >= 64 << 10);
        let changes =
            vec![Change { key: "a".parse().unwrap(), value: Some(blob.map_or(value.clone(), Value::from)) }];
        let digest = Manifest::from_changes(changes.clone()).digest();
        let position = Position { version: (self.values.len() as u32).into(), digest };
        Update {
            channel: channel(),
            from: from.into(),
            version: position.version,
            digest,
            sig: self.key.sign(&channel(), &position),
            deleted: false,
            empty_sig: None,
            rolled_back: Default::default(),
            changes: changes.into(),
        }
    }

    fn finish_download(&mut self) {
        let values: Fetched = self.values.iter().map(|value| (value.hash(), value.clone())).collect();
        let step = self.replica.take_fetched(values).unwrap();
        self.follow(step);
    }

    fn follow(&mut self, step: Step) {
        match step {
            Step::Apply(Received { version, .. }) => self.applied.push(version.get()),
            Step::AskForNewest => self.send_from(self.replica.version().get() as u32),
            Step::Fetch | Step::StillFetching { .. } => {}
            other => panic!("{other:?}"),
        }
    }

    fn fetching(&self) -> Option<u64> {
        self.replica.wants().map(|(update, _)| update.version.get())
    }

    /// Publishes large versions until the edge has made do with version 5, and is fetching version 6.
    fn outpaced() -> Self {
        let mut bench = Self::new();
        (2..=5).for_each(|seed| bench.publish(large(seed, 400_000)));
        assert_eq!(bench.fetching(), Some(4));
        bench.finish_download();
        assert_eq!(bench.applied, [1]);
        bench.publish(large(6, 400_000));
        bench.finish_download();
        assert_eq!(bench.applied, [1, 5]);
        assert_eq!(bench.fetching(), Some(6));
        bench
    }
}

#[test]
fn a_large_fix_takes_the_place_of_a_large_mistake() {
    let mut bench = Bench::new();
    bench.publish(large(2, 400_000));
    bench.publish(large(3, 400_000));
    assert_eq!(bench.fetching(), Some(3));
    bench.finish_download();
    assert_eq!(bench.applied, [1, 3]);
}

#[test]
fn an_outpaced_edge_applies_each_version_that_it_finishes() {
    let mut bench = Bench::outpaced();
    for seed in 7..10 {
        bench.publish(large(seed, 400_000));
        bench.finish_download();
    }
    bench.finish_download();
    assert_eq!(bench.applied, [1, 5, 6, 7, 8, 9]);
}

#[test]
fn an_outpaced_edge_still_takes_a_much_smaller_fix_at_once() {
    let mut bench = Bench::outpaced();
    bench.publish(large(7, 100_000));
    assert_eq!(bench.fetching(), Some(7));
    bench.publish(small("fix"));
    assert_eq!(bench.fetching(), None);
    assert_eq!(bench.applied, [1, 5, 8]);
}

#[test]
fn an_outpaced_edge_drops_a_version_that_is_rolled_back_to_one_that_it_never_fetched() {
    let mut bench = Bench::outpaced();
    bench.publish(large(3, 400_000));
    bench.finish_download();
    assert_eq!(bench.applied, [1, 5, 7]);
}

#[test]
fn an_edge_that_has_stopped_asking_still_does_not_apply_the_mistake_that_it_finishes() {
    let mut bench = Bench::new();
    (2..100).for_each(|seed| bench.publish(large(seed, 100_000)));
    bench.publish(small("fix"));
    assert_eq!(bench.fetching(), Some(4));
    bench.finish_download();
    assert_eq!(bench.applied, [1, 100]);
}

#[test]
fn a_version_is_withheld_no_longer_once_probes_show_that_the_newer_one_will_not_come() {
    let mut bench = Bench::new();
    bench.values.push(small("second"));
    bench.values.push(large(3, 1 << 20));
    bench.send_from(1);
    // A restore loses version 3, so its blob is gone.
    bench.values.pop();
    bench.replica.stop_fetching();
    let key = bench.key.update_key();
    assert_eq!(bench.replica.receive(bench.update_from(1), &key), Step::AskForNewest);

    assert_eq!(bench.replica.receive(bench.update_from(2), &key), Step::Repeat);
    let Step::Apply(received) = bench.replica.receive(bench.update_from(2), &key) else {
        panic!("the second probe should release the version");
    };
    assert_eq!(received.version.get(), 2);
}
