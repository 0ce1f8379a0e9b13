# Each alert has an entry of the same name in docs/operations/runbook.md.
groups:
  - name: deltafan-delivery
    rules:
      # The center computes this gauge from each channel's newest version that is five minutes old, so it
      # needs no `for` and is also right for a channel that changes every second.
      - alert: DeltafanAckRateLow
        expr: deltafan_center_worst_ack_rate_percent < 95 and deltafan_center_active == 1
        labels: { severity: critical }
        annotations:
          summary: Only {{ printf "%.1f" $value }} % of a channel's edges applied a version within five minutes.
          runbook: docs/operations/runbook.md#deltafanackratelow
      - alert: DeltafanRolloutRolledBack
        expr: increase(deltafan_center_rollouts_rolled_back_total[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: A rollout was rolled back.
          runbook: docs/operations/runbook.md#deltafanrolloutrolledback
      - alert: DeltafanDriftFound
        expr: increase(deltafan_center_audit_drifted_total[1h]) > 0
        labels: { severity: warning }
        annotations:
          summary: An audit found edges whose content is not what they acked.
          runbook: docs/operations/runbook.md#deltafandriftfound
      - alert: DeltafanChannelDiverged
        expr: deltafan_center_channels_diverged > 0 and deltafan_center_active == 1
        labels: { severity: critical }
        annotations:
          summary: The fleet holds versions that the center lacks, on {{ $value }} channel(s).
          runbook: docs/operations/runbook.md#deltafanchanneldiverged
      - alert: DeltafanDuplicateEdges
        expr: deltafan_center_duplicate_edges > 0 and deltafan_center_active == 1
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value }} edge id(s) are used by more than one machine."
          runbook: docs/operations/runbook.md#deltafanduplicateedges

      - alert: DeltafanEdgesRefused
        expr: increase(deltafan_center_edges_refused_total[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: The center is at a limit of edges, and has refused some.
          runbook: docs/operations/runbook.md#deltafanedgesrefused

  - name: deltafan-relays
    rules:
      # Aggregated over centers, so that a failover does not restart the wait. A lost parent stands for all below it.
      - alert: DeltafanRelayLost
        expr: |
          max by (relay, region) (deltafan_center_relay_up) == 0 unless on (relay) (
            deltafan_center_relay_info and on (parent)
            label_replace(max by (relay) (deltafan_center_relay_up) == 0, "parent", "$1", "relay", "(.+)")
          )
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: The center has lost relay {{ $labels.relay }} in {{ $labels.region }}.
          runbook: docs/operations/runbook.md#deltafanrelaylost
      - alert: DeltafanRelayLagging
        expr: max by (relay, region) (deltafan_center_relay_lag_seconds and deltafan_center_relay_up == 1) > 30
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: Relay {{ $labels.relay }} in {{ $labels.region }} is {{ $value | humanizeDuration }} behind.
          runbook: docs/operations/runbook.md#deltafanrelaylagging
      - alert: DeltafanRelayNotReady
        expr: deltafan_relay_ready == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: Relay {{ $labels.instance }} runs but cannot serve.
          runbook: docs/operations/runbook.md#deltafanrelaynotready
      - alert: DeltafanRelayCacheFailing
        expr: increase(deltafan_relay_cache_write_failures_total[10m]) > 0
        labels: { severity: warning }
        annotations:
          summary: Relay {{ $labels.instance }} cannot write its cache.
          runbook: docs/operations/runbook.md#deltafanrelaycachefailing

  - name: deltafan-scrapes
    rules:
      # Every other alert on a server is blind while this one fires. The second label is the Helm chart's.
      - alert: DeltafanTargetDown
        expr: up{job=~".*deltafan.*"} == 0 or up{app_kubernetes_io_name="deltafan"} == 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: Prometheus cannot scrape {{ $labels.instance }}.
          runbook: docs/operations/runbook.md#deltafantargetdown

  - name: deltafan-centers
    rules:
      - alert: DeltafanNoActiveCenter
        expr: absent(deltafan_center_active == 1)
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: No center is active, so nothing can be published.
          runbook: docs/operations/runbook.md#deltafannoactivecenter
      - alert: DeltafanStoreDown
        expr: deltafan_center_store_up == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: Center {{ $labels.instance }} cannot use its store.
          runbook: docs/operations/runbook.md#deltafanstoredown

  - name: deltafan-agents
    rules:
      - alert: DeltafanAgentCutOff
        expr: deltafan_agent_connected == 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Agent {{ $labels.instance }} has no relay, so it gets no changes.
          runbook: docs/operations/runbook.md#deltafanagentcutoff
      - alert: DeltafanAgentEmpty
        expr: deltafan_agent_ready == 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: Agent {{ $labels.instance }} has a directory with no content.
          runbook: docs/operations/runbook.md#deltafanagentempty
