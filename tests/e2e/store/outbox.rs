use serde_json::{Value, json};
use tokio_postgres::{Client, NoTls, SimpleQueryMessage};

use super::value;
use crate::fleet::*;

/// An application's database with the outbox table, and a center.
struct Shop {
    client: Client,
    fleet: Fleet,
    postgres: Postgres,
}

impl Shop {
    async fn start(relays: usize) -> Self {
        let postgres = Postgres::start().await;
        let fleet = Fleet::builder().center_flags(&["--max-value-size", "1KiB"]).start(relays).await;
        let client = postgres.client().await;
        client.batch_execute(&fleet.cli(&["outbox", "--print-schema"]).await.ok().stdout).await.unwrap();
        Self { client, fleet, postgres }
    }

    fn outbox(&self, flags: &[&str]) -> Process {
        self.fleet.spawn(&[&["outbox", "--dsn", &self.postgres.url(), "--poll", "10ms"], flags].concat())
    }

    async fn pending(&self) -> i64 {
        let count = "SELECT count(*) FROM deltafan_outbox WHERE set_aside_reason IS NULL";
        self.client.query_one(count, &[]).await.unwrap().get(0)
    }

    async fn pending_becomes(&self, rows: i64) {
        eventually(&format!("{rows} rows are pending"), async || self.pending().await == rows).await;
    }

    async fn channel(&self, name: &str) -> Value {
        self.fleet.api().get(&format!("/v1/channels/{name}")).await.expect(200).json()
    }
}

async fn connect(url: &str) -> Client {
    let (client, connection) = tokio_postgres::connect(url, NoTls).await.unwrap();
    tokio::spawn(connection);
    client
}

/// Inserts rows such as `('flags', 'dark', 'on')`, in one statement.
async fn insert(client: &Client, rows: &str) {
    client
        .batch_execute(&format!("INSERT INTO deltafan_outbox (channel, key, value) VALUES {rows}"))
        .await
        .unwrap();
}

#[tokio::test]
async fn transaction_gives_one_version_per_channel_and_an_aborted_one_none() {
    let shop = Shop::start(0).await;
    let mut outbox = shop.outbox(&[]);
    let transactions = r"
        BEGIN;
        INSERT INTO deltafan_outbox (channel, key, value) VALUES ('flags', 'aborted', 'x');
        ROLLBACK;
        BEGIN;
        INSERT INTO deltafan_outbox (channel, key, value) VALUES ('flags', 'dark', 'off'), ('prices', 'raw', '\x00ff');
        SAVEPOINT inner_part;
        INSERT INTO deltafan_outbox (channel, key, value, message)
            VALUES ('flags', 'dark', 'on', 'order 17'), ('flags', 'beta', '', NULL);
        COMMIT;";
    shop.client.batch_execute(transactions).await.unwrap();
    insert(&shop.client, "('flags', 'beta', NULL)").await;
    shop.pending_becomes(0).await;

    let history = shop.fleet.api().get("/v1/channels/flags/versions").await.json();
    let notes: Vec<_> =
        history["versions"].as_array().unwrap().iter().map(|version| &version["message"]).collect();
    assert_eq!(notes, [&Value::Null, &json!("order 17")]);
    assert_eq!(shop.channel("flags").await["keys"], 1);
    assert_eq!(value(&shop.fleet, "flags", "dark").await.unwrap(), "on");
    assert_eq!(shop.fleet.api().get("/v1/channels/prices/keys/raw").await.body, [0, 0xff]);
    assert!(outbox.terminate().await.success());
}

#[tokio::test]
async fn transaction_that_commits_late_is_published_late_and_holds_nobody_up() {
    let shop = Shop::start(0).await;
    let _outbox = shop.outbox(&[]);
    let slow = shop.postgres.client().await;
    slow.batch_execute("BEGIN").await.unwrap();
    insert(&slow, "('flags', 'late', '1')").await;
    insert(&shop.client, "('flags', 'early', '1')").await;
    shop.pending_becomes(0).await;
    assert_eq!(shop.channel("flags").await["keys"], 1);

    slow.batch_execute("COMMIT").await.unwrap();
    shop.pending_becomes(0).await;
    assert_eq!(shop.channel("flags").await["version"], 2);
    assert_eq!(value(&shop.fleet, "flags", "late").await.unwrap(), "1");
}

#[tokio::test]
async fn of_two_writers_of_a_key_the_one_that_commits_last_wins_even_if_it_began_first() {
    let shop = Shop::start(0).await;
    let first_to_begin = shop.postgres.client().await;
    first_to_begin.batch_execute("BEGIN").await.unwrap();
    insert(&first_to_begin, "('flags', 'other', '1')").await;
    insert(&shop.client, "('flags', 'dark', 'committed first')").await;
    insert(&first_to_begin, "('flags', 'dark', 'committed last')").await;
    first_to_begin.batch_execute("COMMIT").await.unwrap();

    let _outbox = shop.outbox(&[]);
    shop.pending_becomes(0).await;
    assert_eq!(value(&shop.fleet, "flags", "dark").await.unwrap(), "committed last");
}

#[tokio::test]
async fn crash_between_the_publish_and_the_deletion_does_not_publish_again() {
    let mut shop = Shop::start(0).await;
    insert(&shop.client, "('flags', 'dark', 'from the outbox')").await;
    // This lock lets the outbox read the row but not delete it.
    let blocker = shop.postgres.client().await;
    blocker.batch_execute("BEGIN; SELECT FROM deltafan_outbox FOR UPDATE").await.unwrap();
    let mut outbox = shop.outbox(&[]);
    shop.fleet.api().get_until("/v1/channels/flags", json!({"version": 1})).await;
    outbox.kill();
    shop.postgres.crash();
    shop.postgres.start_again().await;
    shop.client = shop.postgres.client().await;
    assert_eq!(shop.pending().await, 1);

    shop.fleet.put("flags", "dark", "from an operator").await;
    shop.fleet.center.restart().await;
    outbox.respawn();
    shop.pending_becomes(0).await;
    assert_eq!(shop.channel("flags").await["version"], 2);
    assert_eq!(value(&shop.fleet, "flags", "dark").await.unwrap(), "from an operator");
}

#[tokio::test]
async fn two_outboxes_publish_each_transaction_once_and_in_order_through_crashes_of_everything() {
    let mut shop = Shop::start(0).await;
    let mut outboxes = [shop.outbox(&[]), shop.outbox(&[])];
    for outbox in &mut outboxes {
        outbox.logs("publishing the outbox").await;
    }
    for number in 1..=120 {
        insert(&shop.client, &format!("('counter', 'n', '{number}')")).await;
        match number {
            20 | 40 => outboxes[0].respawn(),
            60 => shop.fleet.center.restart().await,
            90 => {
                shop.postgres.crash();
                shop.postgres.start_again().await;
                shop.client = shop.postgres.client().await;
            }
            _ => {}
        }
    }
    shop.pending_becomes(0).await;
    assert_eq!(shop.channel("counter").await["version"], 120);
    for version in 1..=120 {
        assert_eq!(
            value(&shop.fleet, "counter", &format!("n?version={version}")).await.unwrap(),
            version.to_string()
        );
    }
}

#[tokio::test]
async fn rows_that_can_never_be_published_are_set_aside_with_their_transaction_and_the_rest_go_on() {
    let shop = Shop::start(0).await;
    shop.fleet.cli(&["send", "shop.purge", "all"]).await.ok();
    let token = shop
        .fleet
        .file("shop.token", shop.fleet.token(&["--role", "publisher", "--channel", "shop.*"]).await);
    for rows in [
        "('bad name', 'key', 'x')",
        "('shop.flags', 'good', 'x'), ('shop.flags', E'bad\\tkey', 'x'), ('shop.prices', 'good', 'x')",
        "('shop.flags', 'large', repeat('x', 2000)::bytea)",
        "('shop.flags', 'huge', repeat('x', 9000)::bytea)",
        "('shop.purge', 'key', 'x')",
        "('billing', 'key', 'x')",
        "('shop.flags', 'later', 'x')",
    ] {
        insert(&shop.client, rows).await;
    }
    let mut outbox =
        shop.outbox(&["--token-file", &token, "--metrics", "127.0.0.1:0", "--max-publish-size", "8KiB"]);
    shop.pending_becomes(0).await;

    let reasons =
        shop.client.query("SELECT set_aside_reason FROM deltafan_outbox ORDER BY id", &[]).await.unwrap();
    let causes =
        ["channel name", "control", "control", "limit is 1024", "--max-publish-size", "message", "billing"];
    assert_eq!(reasons.len(), causes.len());
    for (reason, cause) in reasons.iter().map(|row| row.get::<_, &str>(0)).zip(causes) {
        assert!(reason.contains(cause), "{reason:?} should name {cause:?}");
    }
    assert_eq!(
        (&shop.channel("shop.flags").await["keys"], &shop.channel("shop.prices").await["keys"]),
        (&json!(1), &json!(1))
    );
    let listening = outbox.prints("listening").await;
    let metrics = Http::new(&format!("http://{}", listening.rsplit('=').next().unwrap()));
    eventually("the metrics count the rows", async || {
        let page = metrics.get("/metrics").await.text();
        page.contains("deltafan_outbox_set_aside_total 7\n")
            && page.contains("deltafan_outbox_published_total 2\n")
    })
    .await;

    let mend = "UPDATE deltafan_outbox SET channel = 'shop.named', set_aside_reason = NULL WHERE channel = 'bad name'";
    shop.client.batch_execute(mend).await.unwrap();
    shop.fleet.api().get_until("/v1/channels/shop.named", json!({"version": 1})).await;
}

#[tokio::test]
async fn a_value_that_does_not_parse_is_set_aside_and_trying_it_again_brings_no_old_value_back() {
    let shop = Shop::start(0).await;
    for channel in ["prices", "offers"] {
        shop.fleet.put(channel, "tea.json", "1").await;
        shop.fleet.cli(&["channels", "set", channel, "--validate"]).await.ok();
    }
    insert(
        &shop.client,
        "('prices', 'tea.json', '2'), ('prices', 'milk.json', '3'), ('prices', 'jam.json', '{')",
    )
    .await;
    insert(&shop.client, "('offers', 'tea.json', '{')").await;
    insert(&shop.client, "('prices', 'tea.json', '4')").await;
    insert(&shop.client, "('prices', 'milk.json', '[')").await;
    let _outbox = shop.outbox(&[]);
    shop.pending_becomes(0).await;

    let mend = "UPDATE deltafan_outbox SET value = '5' WHERE key = 'jam.json';
        UPDATE deltafan_outbox SET set_aside_reason = NULL";
    shop.client.batch_execute(mend).await.unwrap();
    shop.pending_becomes(0).await;
    for (key, expected) in [("tea.json", "4"), ("milk.json", "3"), ("jam.json", "5")] {
        assert_eq!(value(&shop.fleet, "prices", key).await.unwrap(), expected, "{key}");
    }
    let left = "SELECT channel || '/' || key FROM deltafan_outbox ORDER BY id";
    let left = shop.client.query(left, &[]).await.unwrap();
    assert_eq!(
        left.iter().map(|row| row.get(0)).collect::<Vec<&str>>(),
        ["offers/tea.json", "prices/milk.json"]
    );
}

#[tokio::test]
async fn channel_past_the_centers_limit_waits_without_holding_up_others() {
    let mut shop = Shop::start(0).await;
    shop.fleet.put("flags", "dark", "off").await;
    shop.fleet.center.flags.extend(["--max-channels".into(), "1".into()]);
    shop.fleet.center.restart().await;
    insert(&shop.client, "('another', 'key', 'x')").await;
    let mut outbox = shop.outbox(&[]);
    outbox.logs("its rows wait").await;
    insert(&shop.client, "('flags', 'dark', 'on')").await;
    shop.pending_becomes(1).await;
    assert_eq!(value(&shop.fleet, "flags", "dark").await.unwrap(), "on");
}

#[tokio::test]
async fn channel_held_by_a_rollout_waits_without_holding_up_others() {
    let shop = Shop::start(1).await;
    shop.fleet.put("waf", "rule", "first").await;
    let _silent_edge = shop.fleet.subscribed(0, "edge-1", "waf").await;
    shop.fleet.status_becomes("waf", json!({"pending": 1})).await;
    let plan = json!({"waves": ["50%", "100%"]});
    shop.fleet
        .publish("waf", json!({"changes": [{"key": "rule", "value": "second"}], "rollout": plan}))
        .await;

    insert(&shop.client, "('waf', 'rule', 'from the outbox')").await;
    let mut outbox = shop.outbox(&[]);
    outbox.logs("its rows wait").await;
    insert(&shop.client, "('flags', 'dark', 'on')").await;
    shop.pending_becomes(1).await;
    assert_eq!(value(&shop.fleet, "flags", "dark").await.unwrap(), "on");

    shop.fleet.api().post("/v1/channels/waf/rollout/abort", &json!({})).await.expect(200);
    shop.pending_becomes(0).await;
    assert_eq!(value(&shop.fleet, "waf", "rule").await.unwrap(), "from the outbox");
}

#[tokio::test]
async fn outbox_with_wrong_settings_says_so_and_touches_no_row() {
    let shop = Shop::start(0).await;
    insert(&shop.client, "('flags', 'dark', 'on')").await;
    let (fleet, url) = (&shop.fleet, shop.postgres.url());
    let viewer = fleet.file("viewer.token", fleet.token(&["--role", "viewer"]).await);

    fleet.cli(&["outbox", "--dsn", &url, "--token-file", &viewer]).await.exits(1).says("role publisher");
    fleet.cli(&["outbox", "--dsn", &url.replace("hunter2", "wrong")]).await.exits(1).says("password");
    fleet
        .cli(&["outbox", "--dsn", &format!("{url}?options=-csearch_path%3Dnowhere")])
        .await
        .exits(1)
        .says("--print-schema");
    fleet.cli(&["outbox", "--dsn", "localhost"]).await.exits(2).says("postgres://");
    assert_eq!(shop.pending().await, 1);
}

#[tokio::test]
async fn outbox_behind_pgbouncer_leaves_the_applications_sessions_as_they_were() {
    let mut shop = Shop::start(0).await;
    let strictest = "ALTER DATABASE deltafan SET default_transaction_isolation = 'serializable'";
    shop.postgres.as_superuser(strictest).await;
    let url = shop.postgres.start_pgbouncer().await;
    let application = connect(&url).await;
    let _outbox = shop.fleet.spawn(&["outbox", "--dsn", &url, "--poll", "10ms"]);
    for number in 0..5 {
        let rows: Vec<_> = (0..10).map(|channel| format!("('c{channel}', 'n', '{number}')")).collect();
        insert(&application, &rows.join(",")).await;
    }
    shop.pending_becomes(0).await;
    for channel in 0..10 {
        assert_eq!(shop.channel(&format!("c{channel}")).await["version"], 5);
    }

    // PgBouncer itself sets the two that are left out, for each of its clients.
    let changed = "SHOW transaction_isolation; SELECT name FROM pg_settings
        WHERE source = 'session' AND name !~ '^(application_name|client_encoding|transaction_)'";
    let replies = application.simple_query(changed).await.unwrap();
    let said = replies.iter().filter_map(|reply| match reply {
        SimpleQueryMessage::Row(row) => row.get(0),
        _ => None,
    });
    assert_eq!(said.collect::<Vec<_>>(), ["serializable"]);
}

#[tokio::test]
async fn database_in_another_encoding_works_and_text_that_is_not_unicode_is_set_aside() {
    let mut shop = Shop::start(0).await;
    let schema = shop.fleet.cli(&["outbox", "--print-schema"]).await.ok().stdout;
    // The byte 0x81 is a control character in the first, no character in the second, and not UTF-8 in the third.
    for (encoding, rows_set_aside) in [("LATIN1", 2), ("WIN1252", 3), ("SQL_ASCII", 3)] {
        let name = encoding.to_lowercase();
        let create =
            format!("CREATE DATABASE {name} OWNER deltafan ENCODING '{encoding}' TEMPLATE template0");
        shop.postgres.as_superuser(&create).await;
        let url = format!("{}?dbname={name}", shop.postgres.url());
        shop.client = connect(&url).await;
        shop.client.batch_execute(&schema).await.unwrap();
        let odd = format!(r"convert_from('\x81', '{encoding}')");
        for row in [
            format!("{odd}, 'key', NULL"),
            format!("'{name}', {odd}, NULL"),
            format!("'{name}', 'noted', {odd}"),
            format!("'{name}', 'café', 'déjà vu'"),
        ] {
            let insert =
                format!("INSERT INTO deltafan_outbox (channel, key, message, value) VALUES ({row}, 'x')");
            shop.client.batch_execute(&insert).await.unwrap();
        }
        let _outbox = shop.fleet.spawn(&["outbox", "--dsn", &url]);
        shop.pending_becomes(0).await;
        assert_eq!(value(&shop.fleet, &name, "café").await.unwrap(), "x");
        let left = shop.client.query("SELECT set_aside_reason FROM deltafan_outbox", &[]).await.unwrap();
        assert_eq!(left.len(), rows_set_aside, "{encoding}");
    }
}
