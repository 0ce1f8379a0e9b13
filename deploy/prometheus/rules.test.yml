# promtool test rules deploy/prometheus/rules.test.yml
rule_files: [rules.yml]
evaluation_interval: 1m

tests:
  - name: a low ack rate fires at once, from the active center alone
    interval: 1m
    input_series:
      - { series: 'deltafan_center_active{instance="a"}', values: '1x5' }
      - { series: 'deltafan_center_active{instance="b"}', values: '0x5' }
      - { series: 'deltafan_center_worst_ack_rate_percent{instance="a"}', values: '100 95 94.5 94.5 99' }
      - { series: 'deltafan_center_worst_ack_rate_percent{instance="b"}', values: '0x5' }
    alert_rule_test:
      - { eval_time: 1m, alertname: DeltafanAckRateLow, exp_alerts: [] }
      - eval_time: 2m
        alertname: DeltafanAckRateLow
        exp_alerts:
          - exp_labels: { severity: critical, instance: a }
            exp_annotations:
              summary: Only 94.5 % of a channel's edges applied a version within five minutes.
              runbook: docs/operations/runbook.md#deltafanackratelow
      - { eval_time: 4m, alertname: DeltafanAckRateLow, exp_alerts: [] }

  - name: a rollback fires for a while, and a restart of the center does not
    interval: 1m
    input_series:
      - { series: 'deltafan_center_rollouts_rolled_back_total{instance="a"}', values: '3 3 0 0 1x30' }
    alert_rule_test:
      - { eval_time: 3m, alertname: DeltafanRolloutRolledBack, exp_alerts: [] }
      - eval_time: 4m
        alertname: DeltafanRolloutRolledBack
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations:
              summary: A rollout was rolled back.
              runbook: docs/operations/runbook.md#deltafanrolloutrolledback
      - { eval_time: 25m, alertname: DeltafanRolloutRolledBack, exp_alerts: [] }

  - name: a target that stays down fires, under either kind of label, and another product's does not
    interval: 1m
    input_series:
      - { series: 'up{job="deltafan-relay", instance="a"}', values: '0x3' }
      - { series: 'up{job="edge/fan", app_kubernetes_io_name="deltafan", instance="b"}', values: '0x3' }
      - { series: 'up{job="deltafan-center", instance="c"}', values: '1 0 1 1' }
      - { series: 'up{job="node", instance="d"}', values: '0x3' }
    alert_rule_test:
      - { eval_time: 1m, alertname: DeltafanTargetDown, exp_alerts: [] }
      - eval_time: 2m
        alertname: DeltafanTargetDown
        exp_alerts:
          - exp_labels: { severity: warning, job: deltafan-relay, instance: a }
            exp_annotations:
              summary: Prometheus cannot scrape a.
              runbook: docs/operations/runbook.md#deltafantargetdown
          - exp_labels: { severity: warning, job: edge/fan, app_kubernetes_io_name: deltafan, instance: b }
            exp_annotations:
              summary: Prometheus cannot scrape b.
              runbook: docs/operations/runbook.md#deltafantargetdown

  - name: drift fires when an audit finds some
    interval: 1m
    input_series:
      - { series: 'deltafan_center_audit_drifted_total{instance="a"}', values: '0 0 2 2' }
    alert_rule_test:
      - { eval_time: 1m, alertname: DeltafanDriftFound, exp_alerts: [] }
      - eval_time: 2m
        alertname: DeltafanDriftFound
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations:
              summary: An audit found edges whose content is not what they acked.
              runbook: docs/operations/runbook.md#deltafandriftfound

  - name: divergence fires at once, and duplicate ids only when they last
    interval: 1m
    input_series:
      - { series: 'deltafan_center_active{instance="a"}', values: '1x20' }
      - { series: 'deltafan_center_channels_diverged{instance="a"}', values: '0 2x19' }
      - { series: 'deltafan_center_duplicate_edges{instance="a"}', values: '3x20' }
    alert_rule_test:
      - { eval_time: 0m, alertname: DeltafanChannelDiverged, exp_alerts: [] }
      - eval_time: 1m
        alertname: DeltafanChannelDiverged
        exp_alerts:
          - exp_labels: { severity: critical, instance: a }
            exp_annotations:
              summary: The fleet holds versions that the center lacks, on 2 channel(s).
              runbook: docs/operations/runbook.md#deltafanchanneldiverged
      - { eval_time: 10m, alertname: DeltafanDuplicateEdges, exp_alerts: [] }
      - eval_time: 15m
        alertname: DeltafanDuplicateEdges
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations:
              summary: 3 edge id(s) are used by more than one machine.
              runbook: docs/operations/runbook.md#deltafanduplicateedges

  - name: refused edges fire until the refusals have stopped
    interval: 1m
    input_series:
      - { series: 'deltafan_center_edges_refused_total{instance="a"}', values: '0 0 7x30' }
    alert_rule_test:
      - { eval_time: 1m, alertname: DeltafanEdgesRefused, exp_alerts: [] }
      - eval_time: 3m
        alertname: DeltafanEdgesRefused
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations:
              summary: The center is at a limit of edges, and has refused some.
              runbook: docs/operations/runbook.md#deltafanedgesrefused
      - { eval_time: 25m, alertname: DeltafanEdgesRefused, exp_alerts: [] }

  - name: a lost relay fires, and one that restarts does not
    interval: 1m
    input_series:
      - { series: 'deltafan_center_relay_up{instance="a",relay="gone",region="eu"}', values: '1 0 0 0' }
      - { series: 'deltafan_center_relay_up{instance="a",relay="back",region="eu"}', values: '1 1 0 1' }
    alert_rule_test:
      - { eval_time: 1m, alertname: DeltafanRelayLost, exp_alerts: [] }
      - eval_time: 2m
        alertname: DeltafanRelayLost
        exp_alerts:
          - exp_labels: { severity: critical, relay: gone, region: eu }
            exp_annotations:
              summary: The center has lost relay gone in eu.
              runbook: docs/operations/runbook.md#deltafanrelaylost

  - name: a lost parent fires for those below it, and a site that is lost by itself fires too
    interval: 1m
    input_series:
      - { series: 'deltafan_center_relay_up{relay="eu-1",region="eu"}', values: '0x3' }
      - { series: 'deltafan_center_relay_up{relay="lyon",region="eu"}', values: '0x3' }
      - { series: 'deltafan_center_relay_up{relay="us-1",region="us"}', values: '1x3' }
      - { series: 'deltafan_center_relay_up{relay="reno",region="us"}', values: '0x3' }
      - { series: 'deltafan_center_relay_info{relay="eu-1"}', values: '1x3' }
      - { series: 'deltafan_center_relay_info{relay="lyon",parent="eu-1"}', values: '1x3' }
      - { series: 'deltafan_center_relay_info{relay="reno",parent="us-1"}', values: '1x3' }
    alert_rule_test:
      - eval_time: 2m
        alertname: DeltafanRelayLost
        exp_alerts:
          - exp_labels: { severity: critical, relay: eu-1, region: eu }
            exp_annotations:
              summary: The center has lost relay eu-1 in eu.
              runbook: docs/operations/runbook.md#deltafanrelaylost
          - exp_labels: { severity: critical, relay: reno, region: us }
            exp_annotations:
              summary: The center has lost relay reno in us.
              runbook: docs/operations/runbook.md#deltafanrelaylost

  - name: a lagging relay fires, and a lost one is not reported twice
    interval: 1m
    input_series:
      - { series: 'deltafan_center_relay_up{relay="slow",region="eu"}', values: '1x5' }
      - { series: 'deltafan_center_relay_lag_seconds{relay="slow",region="eu"}', values: '0 45x4' }
      - { series: 'deltafan_center_relay_up{relay="gone",region="eu"}', values: '0x5' }
      - { series: 'deltafan_center_relay_lag_seconds{relay="gone",region="eu"}', values: '90x5' }
    alert_rule_test:
      - { eval_time: 2m, alertname: DeltafanRelayLagging, exp_alerts: [] }
      - eval_time: 3m
        alertname: DeltafanRelayLagging
        exp_alerts:
          - exp_labels: { severity: warning, relay: slow, region: eu }
            exp_annotations:
              summary: Relay slow in eu is 45s behind.
              runbook: docs/operations/runbook.md#deltafanrelaylagging

  - name: a relay that cannot serve or cannot write fires
    interval: 1m
    input_series:
      - { series: 'deltafan_relay_ready{instance="a"}', values: '0x6' }
      - { series: 'deltafan_relay_cache_write_failures_total{instance="a"}', values: '0 0 4x4' }
    alert_rule_test:
      - { eval_time: 4m, alertname: DeltafanRelayNotReady, exp_alerts: [] }
      - eval_time: 5m
        alertname: DeltafanRelayNotReady
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations:
              summary: Relay a runs but cannot serve.
              runbook: docs/operations/runbook.md#deltafanrelaynotready
      - { eval_time: 1m, alertname: DeltafanRelayCacheFailing, exp_alerts: [] }
      - eval_time: 2m
        alertname: DeltafanRelayCacheFailing
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations:
              summary: Relay a cannot write its cache.
              runbook: docs/operations/runbook.md#deltafanrelaycachefailing

  - name: a failover is quiet, and an outage of the store is not
    interval: 1m
    input_series:
      - { series: 'deltafan_center_active{instance="a"}', values: '1 0 0 0 0 0' }
      - { series: 'deltafan_center_active{instance="b"}', values: '0 0 1 1 0 0' }
      - { series: 'deltafan_center_store_up{instance="b"}', values: '1 1 1 1 0 0' }
    alert_rule_test:
      - { eval_time: 2m, alertname: DeltafanNoActiveCenter, exp_alerts: [] }
      - eval_time: 5m
        alertname: DeltafanNoActiveCenter
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations:
              summary: No center is active, so nothing can be published.
              runbook: docs/operations/runbook.md#deltafannoactivecenter
      - { eval_time: 4m, alertname: DeltafanStoreDown, exp_alerts: [] }
      - eval_time: 5m
        alertname: DeltafanStoreDown
        exp_alerts:
          - exp_labels: { severity: critical, instance: b }
            exp_annotations:
              summary: Center b cannot use its store.
              runbook: docs/operations/runbook.md#deltafanstoredown

  - name: an agent may start and reconnect, but not stay empty or cut off
    interval: 1m
    input_series:
      - { series: 'deltafan_agent_connected{instance="brief"}', values: '0x8 1 0x5' }
      - { series: 'deltafan_agent_connected{instance="lost"}', values: '1 0x14' }
      - { series: 'deltafan_agent_ready{instance="brief"}', values: '0x3 1x10' }
      - { series: 'deltafan_agent_ready{instance="lost"}', values: '0x14' }
    alert_rule_test:
      - { eval_time: 10m, alertname: DeltafanAgentCutOff, exp_alerts: [] }
      - eval_time: 11m
        alertname: DeltafanAgentCutOff
        exp_alerts:
          - exp_labels: { severity: warning, instance: lost }
            exp_annotations:
              summary: Agent lost has no relay, so it gets no changes.
              runbook: docs/operations/runbook.md#deltafanagentcutoff
      - { eval_time: 4m, alertname: DeltafanAgentEmpty, exp_alerts: [] }
      - eval_time: 5m
        alertname: DeltafanAgentEmpty
        exp_alerts:
          - exp_labels: { severity: critical, instance: lost }
            exp_annotations:
              summary: Agent lost has a directory with no content.
              runbook: docs/operations/runbook.md#deltafanagentempty
