//! The driver alone: each test gives it inputs, moves its clock by hand, and reads its actions as short words.

use std::io;
use std::time::UNIX_EPOCH;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use deltafan_blobs::FetchError;
use deltafan_core::pack::Want;
use deltafan_core::protocol::{Answer, ToEdge, Update};
use deltafan_core::{Blob, Change, Changes, ChannelName, Content, Position, SigningKey, ValueHash, Version};
use serde_json::{Value, json};

use super::*;
use crate::machine::{Checkpoint, Follower};

const SECOND: Duration = Duration::from_secs(1);
const DAY: Duration = Duration::from_secs(86_400);
/// What the wall clock reads when a test begins, in Unix seconds.
const START_SECONDS: u64 = 1_800_000_000;

fn key() -> SigningKey {
    SigningKey::from_seed(&[1; 32])
}

/// A token with these claims. Its header is `name`, by which [`describe`] calls it.
fn token(name: &str, mut claims: Value) -> Token {
    claims["update_key"] = json!(key().update_key());
    Token::parse(&format!("{name}.{}.x", URL_SAFE_NO_PAD.encode(claims.to_string()))).unwrap()
}

fn endless(name: &str) -> Token {
    token(name, json!({"edge": "edge"}))
}

fn for_enrolment(name: &str) -> Token {
    token(name, json!({"role": "enroll"}))
}

fn name_of(token_text: &str) -> &str {
    token_text.split('.').next().unwrap()
}

fn channel(name: &str) -> ChannelName {
    name.parse().unwrap()
}

fn snapshot(version: u32) -> Update {
    let content = Content::from_changes([Change::put("key".parse().unwrap(), "value")]);
    let position = Position { version: version.into(), digest: content.digest() };
    Update {
        channel: channel("a"),
        from: Version::ZERO,
        version: position.version,
        digest: position.digest,
        sig: key().sign(&channel("a"), &position),
        deleted: false,
        empty_sig: None,
        rolled_back: Default::default(),
        changes: content.snapshot().into(),
    }
}

fn refused(code: &str) -> Fault {
    Fault::Refused { code: code.into(), message: String::new() }
}

/// An edge with two relays, every transport and a file for its token.
fn settings() -> Settings {
    Settings {
        relays: vec!["first".into(), "second".into()],
        transports: vec![Transport::WebSocket, Transport::Sse, Transport::LongPoll],
        edge: Some("edge".parse().unwrap()),
        heartbeat: None,
        safety_pull_interval: 60 * SECOND,
        has_token_file: true,
        token_source_name: "the source".into(),
    }
}

/// `None` for an action that the tests do not look at.
fn describe(action: &Action) -> Option<String> {
    Some(match action {
        Action::Connect { relay, transport, token } => {
            format!("connect {relay} {transport} {}", name_of(token.text()))
        }
        Action::Disconnect => "disconnect".into(),
        Action::Send(Outgoing::Message(message)) => {
            let message = json!(message);
            format!("{} {}", message["type"].as_str()?, message["channel"].as_str()?)
        }
        Action::Send(Outgoing::Poll(from)) => format!("poll {} {}", from.channel, from.version),
        Action::Request(SideRequest::SafetyPull(from)) => format!("pull {}", from.channel),
        Action::Request(SideRequest::TryTransports { transports, .. }) => format!("try {transports:?}"),
        Action::Request(SideRequest::FindFreshRelay { relays, .. }) => format!("search {relays:?}"),
        Action::Request(SideRequest::RenewToken) => "renew".into(),
        Action::CancelSafetyPulls => "cancel pulls".into(),
        Action::MakeSecret(_) => "make secret".into(),
        Action::StoreTokens(tokens) => format!("store {}", name_of(&tokens.renewed)),
        Action::Trade { relay, token, secret } => format!("trade {relay} {} {secret}", name_of(token.text())),
        Action::CancelTrade => "cancel trade".into(),
        Action::StartDownload { channel, .. } => format!("download {channel}"),
        Action::StopDownload(channel) => format!("stop download {channel}"),
        Action::Deliver { delivery: Delivery::Update { received, .. }, .. } => {
            format!("give {}", received.version)
        }
        Action::Deliver { delivery: Delivery::Recheck { is_probe: true }, .. } => "recheck for probe".into(),
        Action::Deliver { delivery: Delivery::Recheck { is_probe: false }, .. } => "recheck".into(),
        Action::Deliver { channel, delivery: Delivery::Refusal(_) } => format!("refused {channel}"),
        _ => return None,
    })
}

struct Bench {
    driver: Driver,
    now: Instant,
    wall_time: SystemTime,
    source: Token,
}

impl Bench {
    fn new(settings: Settings, source: Token, stored: Option<StoredTokens>) -> Self {
        let now = Instant::now();
        let wall_time = UNIX_EPOCH + Duration::from_secs(START_SECONDS);
        let credentials = Credentials { from_source: source.clone(), stored };
        let driver = Driver::new(settings, credentials, now, wall_time, Rng::with_seed(1)).unwrap();
        Self { driver, now, wall_time, source }
    }

    /// An edge that follows the channel `a`, and has heard from the first relay.
    fn connected(source: Token) -> Self {
        let mut bench = Self::new(settings(), source, None);
        bench.subscribe("a", AckRepeats::Automatic);
        bench.wait();
        bench.hear(Incoming::Heartbeat);
        bench
    }

    /// Gives the driver an input, and describes its actions. The token's source is read without a word.
    fn give(&mut self, input: Input) -> String {
        self.driver.handle(input, self.now);
        let mut words = Vec::new();
        while let Some(action) = self.driver.next_action() {
            words.extend(describe(&action));
            if matches!(action, Action::ReadTokenSource) {
                let token = Some(self.source.clone());
                self.driver.handle(Input::TokenSourceRead { token, wall_time: self.wall_time }, self.now);
            }
        }
        words.join(", ")
    }

    /// Moves the clocks from deadline to deadline, until the driver does something.
    fn wait(&mut self) -> String {
        for _ in 0..1000 {
            let pause = self.driver.deadline().unwrap().saturating_duration_since(self.now);
            self.now += pause;
            self.wall_time += pause;
            let words = self.give(Input::Deadline);
            if !words.is_empty() {
                return words;
            }
        }
        panic!("the driver does nothing");
    }

    fn subscribe(&mut self, name: &str, ack_repeats: AckRepeats) -> String {
        let follower = Box::new(Follower::resume(channel(name), &Checkpoint::default(), None));
        self.give(Input::Subscribe { follower, ack_repeats })
    }

    fn hear(&mut self, incoming: Incoming) -> String {
        self.give(Input::Incoming(incoming))
    }

    fn hear_error(&mut self, name: Option<&str>, code: &str) -> String {
        let error = ToEdge::Error { channel: name.map(channel), code: code.into(), message: String::new() };
        self.hear(Incoming::Message(error))
    }

    fn fail(&mut self, fault: Fault) -> String {
        self.give(Input::ConnectionFailed(fault))
    }

    fn find(&mut self, finding: Finding) -> String {
        self.give(Input::Finding(finding))
    }

    fn make_secret(&mut self) -> String {
        self.give(Input::SecretMade(Ok("secret".into())))
    }

    fn ack(&mut self, version: u32) -> String {
        self.give(Input::Answer { channel: channel("a"), answer: Answer::ack(version.into()) })
    }
}

#[test]
fn client_connects_only_once_it_follows_a_channel() {
    let mut bench = Bench::new(settings(), endless("t"), None);
    assert_eq!(bench.driver.deadline(), None);
    assert_eq!(bench.subscribe("a", AckRepeats::Automatic), "");
    assert_eq!(bench.wait(), "connect 0 websocket t, subscribe a");
}

#[test]
fn next_relay_is_told_the_answer_that_was_given_between_connections() {
    let mut bench = Bench::connected(endless("t"));
    assert_eq!(bench.hear(Incoming::Update(snapshot(1))), "give 1");
    assert_eq!(bench.fail(Fault::Silent), "disconnect");
    assert_eq!(bench.ack(1), "");
    assert_eq!(bench.wait(), "connect 1 websocket t, subscribe a, ack a");
}

#[test]
fn application_that_rechecks_is_asked_in_place_of_a_repeated_ack() {
    let mut bench = Bench::new(settings(), endless("t"), None);
    bench.subscribe("a", AckRepeats::AfterRecheck);
    bench.wait();
    bench.hear(Incoming::Update(snapshot(1)));
    assert_eq!(bench.ack(1), "ack a");
    let probe = Update { from: 1.into(), changes: Changes::default(), ..snapshot(1) };
    assert_eq!(bench.hear(Incoming::Update(probe)), "recheck for probe");
    bench.fail(Fault::Silent);
    assert_eq!(bench.wait(), "connect 1 websocket t, recheck, subscribe a");
}

#[test]
fn observer_sends_no_answer_or_goodbye_and_never_trades() {
    let mut bench = Bench::new(Settings { edge: None, ..settings() }, endless("t"), None);
    bench.subscribe("a", AckRepeats::Automatic);
    bench.wait();
    bench.hear(Incoming::Update(snapshot(1)));
    assert_eq!(bench.ack(1), "");
    assert_eq!(bench.driver.goodbyes(), []);
    assert_eq!(bench.fail(refused(code::TOKEN_REVOKED)), "disconnect");
}

#[test]
fn goodbye_covers_a_channel_that_was_left_before() {
    let mut bench = Bench::connected(endless("t"));
    bench.subscribe("b", AckRepeats::Automatic);
    assert_eq!(bench.give(Input::Unsubscribe(channel("a"))), "unsubscribe a");
    assert_eq!(
        bench.driver.goodbyes(),
        ["b", "a"].map(|name| FromEdge::Goodbye { channel: Some(channel(name)) })
    );
}

#[test]
fn edge_on_a_worse_transport_returns_to_the_better_one() {
    let mut bench = Bench::new(Settings { relays: vec!["only".into()], ..settings() }, endless("t"), None);
    bench.subscribe("a", AckRepeats::Automatic);
    bench.wait();
    bench.fail(Fault::Protocol("no upgrade".into()));
    assert_eq!(bench.wait(), "connect 0 sse t, subscribe a");
    bench.hear(Incoming::Heartbeat);
    assert_eq!(bench.wait(), "pull a, try [WebSocket]");
    assert_eq!(bench.find(Finding::WorkingTransport(Some(0))), "connect 0 websocket t, subscribe a");
}

#[test]
fn edge_returns_to_an_earlier_relay_that_is_fresh() {
    let mut bench = Bench::connected(endless("t"));
    bench.fail(Fault::Silent);
    bench.wait();
    bench.hear(Incoming::Message(ToEdge::Pong { versions: Version::ZERO }));
    assert_eq!(bench.wait(), "search [0]");
    assert_eq!(bench.find(Finding::FreshRelay(Some(0))), "connect 0 websocket t, subscribe a");
}

#[test]
fn stale_relay_is_not_read_until_the_first_search_ends_and_is_left_only_for_a_fresh_one() {
    let mut bench = Bench::connected(endless("t"));
    bench.hear_error(None, code::STALE);
    assert!(bench.driver.is_reading_paused());
    assert_eq!(bench.wait(), "search [0, 1]");
    assert_eq!(bench.find(Finding::FreshRelay(None)), "");
    assert!(!bench.driver.is_reading_paused());
    assert_eq!(bench.wait(), "search [0, 1]");
    assert_eq!(bench.find(Finding::FreshRelay(Some(1))), "connect 1 websocket t, subscribe a");
}

#[test]
fn edge_on_a_stale_relay_trades_a_revoked_token_through_a_relay_that_has_the_center() {
    let mut bench = Bench::connected(endless("old"));
    bench.hear_error(Some("a"), code::STALE);
    assert_eq!(bench.wait(), "search [0, 1]");
    assert_eq!(bench.wait(), "search [0, 1]");
    assert_eq!(bench.find(Finding::TokenRevoked { relay: 1 }), "make secret");
    assert_eq!(bench.make_secret(), "trade 1 old secret");
    assert_eq!(bench.give(Input::Traded(Err(refused(code::TOKEN_REVOKED)))), "", "the edge keeps its relay");
    assert_eq!(bench.find(Finding::TokenRevoked { relay: 1 }), "", "the next trade waits for its turn");

    assert_eq!(bench.wait(), "search [0, 1]");
    assert_eq!(bench.find(Finding::TokenRevoked { relay: 1 }), "trade 1 old secret");
    assert_eq!(bench.give(Input::Traded(Ok(endless("new")))), "store new, disconnect");
}

#[test]
fn safety_pull_gives_only_what_the_stream_has_not_and_ends_when_the_stream_brings_a_part() {
    let mut bench = Bench::connected(endless("t"));
    assert_eq!(bench.wait(), "pull a");
    assert_eq!(bench.find(Finding::Pulled(Some(snapshot(1)))), "give 1");
    assert_eq!(bench.wait(), "pull a");
    assert_eq!(bench.hear(Incoming::Update(snapshot(2))), "give 2");
    assert_eq!(bench.find(Finding::Pulled(Some(snapshot(2)))), "");
    assert_eq!(bench.wait(), "pull a");
    assert_eq!(bench.hear(Incoming::Part), "cancel pulls");
}

#[test]
fn relay_that_lacks_one_of_two_channels_is_left_at_the_next_safety_round() {
    let mut bench = Bench::connected(endless("t"));
    bench.subscribe("b", AckRepeats::Automatic);
    assert_eq!(bench.hear_error(Some("b"), code::UNAVAILABLE), "");
    assert_eq!(bench.hear(Incoming::Update(snapshot(1))), "give 1");
    assert_eq!(bench.wait(), "disconnect");
}

#[test]
fn forbidden_channel_is_asked_for_again_with_a_trade_and_the_others_go_on() {
    let mut bench = Bench::connected(endless("t"));
    bench.subscribe("b", AckRepeats::Automatic);
    assert_eq!(bench.hear_error(Some("b"), code::FORBIDDEN), "refused b");
    assert_eq!(bench.wait(), "pull a, make secret, subscribe b");
    assert_eq!(bench.make_secret(), "trade 0 t secret");
    assert_eq!(bench.give(Input::Traded(Err(refused(code::NO_SUCCESSOR)))), "");
}

#[test]
fn revoked_token_is_traded_and_its_successor_is_stored_before_it_is_used() {
    let mut bench = Bench::connected(endless("old"));
    assert_eq!(bench.hear_error(None, code::TOKEN_REVOKED), "disconnect, make secret");
    assert_eq!(bench.make_secret(), "trade 0 old secret");
    assert_eq!(bench.driver.deadline(), None, "no attempt to connect begins during a trade");
    let traded_at = bench.now;
    let successor = token("new", json!({"labels": {"site": "b"}}));
    assert_eq!(bench.give(Input::Traded(Ok(successor))), "store new");
    assert_eq!(bench.wait(), "connect 1 websocket new, subscribe a");
    assert_eq!(bench.now - traded_at, PAUSE_AFTER_NEW_LABELS);
}

#[test]
fn enrolment_waits_until_its_secret_is_stored_and_keeps_that_secret() {
    let mut bench = Bench::new(settings(), for_enrolment("image"), None);
    bench.subscribe("a", AckRepeats::Automatic);
    assert_eq!(bench.wait(), "make secret");
    assert_eq!(bench.give(Input::SecretMade(Err(Error::Closed))), "");
    assert_eq!(bench.wait(), "make secret");
    assert_eq!(bench.make_secret(), "trade 1 image secret");
    bench.give(Input::Traded(Err(Fault::Network("the reply was lost".into()))));
    assert_eq!(bench.wait(), "trade 0 image secret");
    assert_eq!(bench.give(Input::Traded(Ok(endless("own")))), "store own");
    assert_eq!(bench.wait(), "connect 0 websocket own, subscribe a");
    assert_eq!(bench.fail(refused(code::UNAUTHORIZED)), "disconnect, trade 0 image secret");
}

#[test]
fn stored_token_counts_only_for_its_own_edge_and_source() {
    let first_connection = |source: Token, renewed: Token| {
        let original = endless("original").text().into();
        let stored = StoredTokens { original, renewed: renewed.text().into(), secret: None };
        let mut bench = Bench::new(settings(), source, Some(stored));
        bench.give(Input::StayConnected);
        bench.wait()
    };
    assert_eq!(first_connection(endless("original"), endless("kept")), "connect 0 websocket kept");
    assert_eq!(first_connection(endless("replaced"), endless("kept")), "connect 0 websocket replaced");
    assert_eq!(first_connection(for_enrolment("image"), endless("kept")), "connect 0 websocket kept");
    let of_other_edge = token("copied", json!({"edge": "other"}));
    assert_eq!(first_connection(endless("original"), of_other_edge), "connect 0 websocket original");
}

#[test]
fn new_token_in_the_source_ends_a_long_pause() {
    let mut bench = Bench::new(Settings { edge: None, ..settings() }, endless("old"), None);
    bench.give(Input::StayConnected);
    for _ in 0..12 {
        bench.wait();
        bench.fail(refused(code::TOKEN_EXPIRED));
    }
    let replaced_at = bench.now;
    bench.source = endless("new");
    assert_eq!(bench.wait(), "connect 0 websocket new");
    assert!(bench.now - replaced_at <= REREAD_PERIOD);
}

#[test]
fn new_token_in_the_source_ends_a_trade_of_the_old_one() {
    let mut bench = Bench::connected(endless("old"));
    bench.subscribe("b", AckRepeats::Automatic);
    bench.hear_error(Some("b"), code::FORBIDDEN);
    bench.wait();
    assert_eq!(bench.make_secret(), "trade 0 old secret");
    bench.source = endless("new");
    assert_eq!(bench.wait(), "cancel trade, disconnect, connect 0 websocket new, subscribe a, subscribe b");
}

#[test]
fn token_is_renewed_before_half_its_life_and_again_after_a_failure() {
    let mut bench = Bench::connected(token("old", json!({"iat": START_SECONDS, "exp": START_SECONDS + 60})));
    let issued_at = bench.now;
    assert_eq!(bench.wait(), "renew");
    assert!((21 * SECOND..=30 * SECOND).contains(&(bench.now - issued_at)));
    assert_eq!(bench.find(Finding::Renewal(Err(Fault::Silent))), "");
    assert_eq!(bench.wait(), "renew");
    let renewed = Finding::Renewal(Ok(endless("new")));
    assert_eq!(bench.find(renewed), "store new, connect 0 websocket new, subscribe a");
}

#[test]
fn token_without_expiry_is_renewed_monthly_but_only_where_the_renewal_is_kept() {
    let is_due = |age: Duration, settings: Settings| {
        let bench = Bench::new(settings, token("t", json!({"iat": START_SECONDS - age.as_secs()})), None);
        bench.driver.tokens.renew_at().map(|renew_at| renew_at <= bench.now)
    };
    assert_eq!(is_due(20 * DAY, settings()), Some(false));
    assert_eq!(is_due(31 * DAY, settings()), Some(true));
    assert_eq!(is_due(31 * DAY, Settings { has_token_file: false, ..settings() }), None);
}

#[test]
fn token_that_has_aged_while_the_machine_slept_is_renewed_on_waking() {
    let mut bench = Bench::connected(token("t", json!({"iat": START_SECONDS})));
    bench.wall_time += 31 * DAY;
    assert_eq!(bench.wait(), "pull a");
    assert_eq!(bench.driver.deadline(), Some(bench.now));
    assert_eq!(bench.wait(), "renew");
}

#[test]
fn download_that_the_disk_refuses_is_paused_and_then_the_channel_subscribes_again() {
    let mut bench = Bench::connected(endless("t"));
    let blob = Blob { sha256: ValueHash::of("large"), bytes: 1 << 20 };
    let damaged = || Input::BlobsDamaged { channel: channel("a"), blobs: vec![Want::from(blob)] };
    assert_eq!(bench.give(damaged()), "download a");
    let result = Err(FetchError::Disk(io::ErrorKind::StorageFull.into()));
    assert_eq!(bench.give(Input::Downloaded { channel: channel("a"), result }), "");
    assert_eq!(bench.give(damaged()), "");
    assert_eq!(bench.wait(), "subscribe a");
    assert_eq!(bench.give(damaged()), "download a");
    assert_eq!(bench.give(Input::Unsubscribe(channel("a"))), "stop download a, unsubscribe a");
}
