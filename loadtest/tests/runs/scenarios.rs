use crate::{EXECUTABLE, command, passes, results};

const MIX: &str = "--transports ws,sse,poll";

#[test]
fn steady_run_reports_the_product_beside_the_floor() {
    let figures = [
        "last_ack_ms.p50",
        "floor_last_ack_ms.p50",
        "relay_cpu_us_per_update",
        "generator_cpu_us_per_update",
        "center_cpu_percent_of_relays",
        "relay_kib_per_edge",
        "upstream_bytes_per_edge",
        "delivery_ms.deltafan.p99",
        "delivery_ms.floor.p99",
    ];
    let results = passes("--edges 1000 --relays 3 --generators 2 --rounds 3", &figures);
    assert_eq!([&results["edges"], &results["relays"]], [1000, 3]);
    let met = results["last_ack_over_floor"].as_f64().unwrap() <= 1.1;
    assert_eq!(results["targets"]["last_ack_over_floor"], serde_json::json!({"at_most": 1.1, "met": met}));
}

#[test]
fn sites_under_regional_relays_are_measured_and_outlive_one_of_those() {
    let results = passes("--edges 100 --relays 4 --regions 2 --rounds 2", &["last_ack_over_floor"]);
    assert_eq!(results["targets"]["last_ack_over_floor"]["at_most"], 1.2);

    let results = passes("--scenario tiers --edges 100 --relays 4 --regions 2 --size 2MB", &["recovery_ms"]);
    assert!(results["moved_sites"].as_f64() >= Some(1.0) && results["disconnects"].as_f64() == Some(0.0));
    assert!((1.0..1.9).contains(&results["center_bytes_over_copies"].as_f64().unwrap()), "{results:#}");
}

#[test]
fn links_on_tcp_are_compared_with_those_on_quic() {
    passes("--scenario links --edges 100 --rounds 2", &["tcp_over_quic"]);
}

#[test]
fn floor_can_be_measured_after_the_product() {
    passes("--edges 100 --rounds 2 --floor-after --heartbeat 1m", &["last_ack_over_floor"]);
}

#[test]
fn center_is_compared_with_that_of_another_build() {
    let build = tempfile::tempdir().unwrap();
    let arguments = format!("--edges 100 --rounds 2 --baseline {}", build.path().display());
    let failure = results(&arguments, 1)["failure"].to_string();
    assert!(failure.contains("cannot run") && failure.contains("deltafan-center"), "{failure}");

    // Under these names the load tester is the product.
    for program in ["deltafan-center", "deltafan-relay"] {
        std::os::unix::fs::symlink(EXECUTABLE, build.path().join(program)).unwrap();
    }
    let results = passes(&arguments, &["center_cpu_over_baseline", "baseline_last_ack_ms.p50"]);
    assert_eq!(results["targets"]["center_cpu_over_baseline"]["at_most"], 0.6);
}

#[test]
fn edges_behind_scripted_relays_are_counted_exactly_across_a_crash() {
    let figures = [
        "center_cpu_us_per_edge",
        "center_bytes_per_edge",
        "status_over_small",
        "restart_publish_ms",
        "restart_exact_ms",
    ];
    let results = passes("--scenario ledger --edges 5003 --relays 3 --rounds 1", &figures);
    assert_eq!(results["scripted_relays"], true);
    assert_eq!(results["counted"], serde_json::json!({"acked": 4903, "failed": 50, "pending": 50}));
}

#[test]
fn bystander_is_timed_beside_every_heavy_call() {
    let results = passes("--scenario bystander --edges 200 --duration 200ms", &["quiet.p99_ms"]);
    let calls = results["beside"].as_object().unwrap();
    assert_eq!(calls.len(), 20);
    for (call, figures) in calls {
        assert!(figures["samples"].as_u64().unwrap() > 0, "{call}");
        assert!(results["targets"][format!("beside.{call}.p99_ms")]["met"].is_boolean(), "{call}");
    }
}

#[test]
fn every_transport_works_over_tls_on_several_channels() {
    passes(
        &format!("--edges 150 --channels 4 --tls --rounds 2 {MIX}"),
        &["last_ack_ms.p50", "floor_last_ack_ms.p50"],
    );
}

#[test]
fn peers_carry_the_same_updates_and_count_every_ack() {
    let figures =
        ["peers.nats.cpu_us_per_update", "peers.nchan.cpu_us_per_update", "relay_cpu_over_best_peer"];
    passes("--edges 100 --relays 1 --one-core --peers --rounds 2", &figures);
}

#[test]
fn table_and_page_show_figures_beside_their_targets() {
    let directory = tempfile::tempdir().unwrap();
    let file = directory.path().join("report.html");
    let output = command("--scenario scale --edges 200 --rounds 2 --report").arg(&file).output().unwrap();
    let (table, page) = (String::from_utf8(output.stdout).unwrap(), std::fs::read_to_string(file).unwrap());
    assert!(output.status.success(), "{table}");
    for text in [&table, &page] {
        let row = text.lines().find(|line| line.contains("ten times the edges")).unwrap();
        assert!(row.contains("≤ 12 ×") && (row.ends_with("met") || row.ends_with("missed")), "{row}");
    }
    assert_eq!(page.matches("<polyline").count(), 2);
}

#[test]
fn burst_leaves_every_edge_on_the_last_version() {
    let results = passes(
        &format!("--edges 90 --rate 100 --duration 2s --channels 2 --rounds 1 {MIX}"),
        &["last_ack_over_floor"],
    );
    assert_eq!(results["publishes"], 200);
    assert_eq!(results["center_kib_series"].as_array().unwrap().len(), 31);
}

#[test]
fn no_edge_skips_a_message() {
    let results = passes(
        &format!("--scenario messages --edges 90 --rate 50 --duration 2s {MIX}"),
        &["last_ack_ms.p50"],
    );
    assert_eq!(results["publishes"], 100);
}

#[test]
fn large_update_arrives_whole_on_every_transport() {
    passes(&format!("--scenario memory --edges 30 {MIX}"), &["relay_kib_per_edge_after_update"]);
}

#[test]
fn agent_is_measured_idle_and_refused() {
    passes(
        "--scenario agent --tls",
        &["size_mib", "resident_mib", "refused.bytes_per_try", "refused.mb_per_day"],
    );
}

#[test]
fn edges_of_a_killed_relay_move_and_are_counted_once() {
    let results = passes(&format!("--scenario relay-kill --edges 300 --relays 3 {MIX}"), &["recovery_ms"]);
    assert_eq!(results["disconnects"], 100);
}

#[test]
fn offline_tenth_catches_up() {
    let results = passes(&format!("--scenario offline --edges 300 --rounds 3 {MIX}"), &["catch_up_ms"]);
    assert_eq!(results["returning_edges"], 30);
}

#[test]
fn edges_that_stop_reading_catch_up() {
    passes(
        &format!("--scenario slow-readers --edges 100 --rounds 4 --payload 100KiB {MIX}"),
        &["returning_edges"],
    );
}

#[test]
fn each_device_follows_a_channel_of_its_own() {
    let results = passes(
        "--scenario devices --edges 300 --generators 2",
        &["center_kib_per_channel", "relay_kib_per_channel"],
    );
    assert_eq!(results["channels"], 300);
}

#[test]
fn rust_client_acks_one_key_of_a_large_channel() {
    passes("--scenario large-channel --keys 5000 --rounds 2", &["large_over_small"]);
}

#[test]
fn unchanged_polls_are_304_from_relay_and_nginx() {
    passes("--scenario polls --duration 2s --rounds 1", &["polls_per_second", "nginx_polls_per_second"]);
}

/// At a high gate the first few failures start the rollback, which may spare the rest of the wave. A gate of
/// 1 is out of reach only once the whole wave has failed.
fn exposes_exactly_the_first_wave(fault: &str, figures: &[&str]) {
    let results = passes(&format!("--scenario bad-rollout --edges 10000 --fault {fault}"), figures);
    assert_eq!(results["exposed_edges"], 100);
}

#[test]
fn rollout_that_edges_reject_stops_at_the_first_wave() {
    exposes_exactly_the_first_wave("reject --gate 1", &["canaries_restored_ms"]);
}

#[test]
fn rollout_that_crashes_edges_stops_at_the_first_wave() {
    exposes_exactly_the_first_wave("crash --gate 1", &["rolled_back_ms"]);
}

#[test]
fn rollout_that_crashes_edges_during_the_bake_stops_at_the_first_wave() {
    exposes_exactly_the_first_wave("late-crash", &["rolled_back_ms"]);
}

#[test]
fn under_churn_good_versions_pass_and_bad_ones_stop_at_the_first_wave() {
    let figures = ["wait_99_ms", "goodbyes", "vanished"];
    let results = passes("--scenario churn --edges 1000 --generators 2 --rounds 2", &figures);
    assert_eq!(results["good_rollouts"], 2);
    for fault in ["reject", "crash", "late_crash"] {
        assert!((1..40).contains(&results[fault]["exposed_edges"].as_u64().unwrap()), "{results:#}");
    }
}

#[test]
fn churn_run_fails_if_a_good_rollout_does() {
    let arguments = "--edges 1000 --rounds 1 --gate 100 --vanish 100 --forget-ephemeral-after 1s";
    let failure = results(&format!("--scenario churn {arguments}"), 1)["failure"].to_string();
    assert!(failure.contains("a good rollout is rolled_back"), "{failure}");
}

#[test]
fn every_purge_reaches_the_command_of_a_real_agent() {
    let figures =
        ["delay_ms.p99", "center.memory_mib", "center.disk_mib", "relay.disk_mib", "agent.disk_mib"];
    for batch in ["--exec-batch 10", "--no-batch"] {
        let results = passes(&format!("--scenario purges --rate 100 --duration 2s {batch}"), &figures);
        assert_eq!(results["purges"], 200);
    }
}

#[test]
fn an_edit_is_measured_on_each_hop_beside_other_tools() {
    let (directory, mut random) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(1));
    let list: String = (0..50_000).map(|_| format!("host-{}.example\n", random.u32(..))).collect();
    let [old, new] =
        [("old", list.clone()), ("new", list.replacen("77.", "seven.", 6))].map(|(name, text)| {
            std::fs::write(directory.path().join(name), text).unwrap();
            directory.path().join(name).display().to_string()
        });
    let figures = ["zstd_patch_bytes", "rsync_bytes", "bsdiff_bytes", "edit.link_bytes", "last_ack_ms.p50"];
    let results = passes(&format!("--files {old} {new} --edges 30 --rounds 2 {MIX}"), &figures);
    for step in ["edit", "rename"] {
        let bytes = results[step]["edge_bytes"].as_f64().unwrap();
        assert!((300.0..1000.0).contains(&bytes), "{results:#}");
    }
}

#[test]
fn a_large_value_resumes_on_each_hop() {
    let results = passes("--scenario thin-links --size 5MB", &["edge.beside_ms", "link.beside_ms"]);
    for hop in ["edge", "link"] {
        assert!((1.0..1.3).contains(&results[hop]["cut_over_size"].as_f64().unwrap()), "{results:#}");
    }
}

#[test]
fn a_pushed_directory_reaches_an_agent_which_then_reads_only_what_changes() {
    let results = passes(
        "--scenario huge-channel --size 20MiB",
        &["heap_mib.center", "heap_mib.agent", "heap_mib.cli"],
    );
    assert_eq!(results["targets"]["one_file_mib"]["met"], true);
}

#[test]
fn edges_of_every_kind_catch_up_on_a_changing_channel() {
    passes("--scenario cold-edges --size 2MiB", &["catch_up_s", "relay_mib"]);
}

#[test]
fn nacos_clients_on_both_protocols_read_each_change_and_are_counted() {
    passes(
        "--scenario nacos --edges 20 --rounds 2",
        &["grpc.cpu_ms", "grpc.resident_mib", "http.delivery_ms"],
    );
}

#[test]
fn a_backlog_of_kafka_records_reaches_a_channel_as_keys_and_as_messages() {
    passes("--scenario kafka --records 3000", &["keys.records_per_second", "messages.records_per_second"]);
}
