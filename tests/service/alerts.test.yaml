# For `promtool test rules`. In each test, host a has the fault and host b comes close to it.
rule_files: [../../systemd/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="gatekeeper",instance="a"}', values: 0x60}
      - {series: 'up{job="gatekeeper",instance="b"}', values: 1 0 1x58}
    alert_rule_test:
      - {alertname: GatekeeperDown, eval_time: 1m}
      - alertname: GatekeeperDown
        eval_time: 3m
        exp_alerts:
          - exp_labels: {instance: a, job: gatekeeper, severity: critical}
            exp_annotations: {summary: "The daemon on a does not answer."}
  - interval: 1m
    input_series:
      - {series: 'gatekeeper_healthy{instance="a"}', values: 0x60}
      - {series: 'gatekeeper_healthy{instance="b"}', values: 1 1 0 0 1x50}
    alert_rule_test:
      - {alertname: GatekeeperUnhealthy, eval_time: 1m}
      - alertname: GatekeeperUnhealthy
        eval_time: 3m
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations: {summary: "A process on a is failing. See gatekeeper status."}
  - interval: 1m
    input_series:
      - {series: 'gatekeeper_record_failures_total{instance="a"}', values: 0 0 1x60}
      - {series: 'gatekeeper_record_failures_total{instance="b"}', values: 7 7 0x60}
    alert_rule_test:
      - {alertname: GatekeeperCannotRecord, eval_time: 10m}
      - alertname: GatekeeperCannotRecord
        eval_time: 3m
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations: {summary: "Records cannot be written on a. Check the disk."}
  - interval: 1m
    input_series:
      - {series: 'gatekeeper_violations_total{severity="critical",instance="a"}', values: 0 0 1x60}
      - {series: 'gatekeeper_violations_total{severity="critical",instance="b"}', values: 4x60}
      - {series: 'gatekeeper_violations_total{severity="high",instance="b"}', values: 0+9x60}
    alert_rule_test:
      - {alertname: GatekeeperCriticalViolation, eval_time: 10m}
      - alertname: GatekeeperCriticalViolation
        eval_time: 3m
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations: {summary: "A critical violation on a. See violations.jsonl."}
  - interval: 1m
    input_series:
      - {series: 'gatekeeper_pods_unguarded{instance="a"}', values: 1x60}
      - {series: 'gatekeeper_pods_unguarded{instance="b"}', values: 1 0x59}
    alert_rule_test:
      - {alertname: GatekeeperPodsUnguarded, eval_time: 0m}
      - alertname: GatekeeperPodsUnguarded
        eval_time: 2m
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations: {summary: "Pods run unguarded on a; `gatekeeper status` there names them."}
  - interval: 1m
    input_series:
      - {series: 'gatekeeper_disk_low{instance="a"}', values: "0 1 1 1 0 0"}
    alert_rule_test:
      - {alertname: GatekeeperDiskLow, eval_time: 5m}
      - alertname: GatekeeperDiskLow
        eval_time: 3m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations: {summary: "The disk for the records on a is nearly full."}
  - interval: 1m
    input_series:
      - {series: 'gatekeeper_pods_waiting{instance="a"}', values: 1x60}
      - {series: 'gatekeeper_pods_waiting{instance="b"}', values: 1 0x59}
    alert_rule_test:
      - {alertname: GatekeeperPodsWaiting, eval_time: 4m}
      - alertname: GatekeeperPodsWaiting
        eval_time: 6m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations: {summary: "Pods cannot start on a; `gatekeeper status` there says why."}
  - interval: 1m
    input_series:
      - {series: 'gatekeeper_restarts_total{instance="a"}', values: 0+1x10 10x50}
      - {series: 'gatekeeper_restarts_total{instance="b"}', values: 0 1x60}
    alert_rule_test:
      - {alertname: GatekeeperWorkersRestarting, eval_time: 30m}
      - alertname: GatekeeperWorkersRestarting
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations: {summary: "Workers on a keep being replaced."}
  - interval: 1m
    input_series:
      - {series: 'gatekeeper_reload_failed{instance="a"}', values: 1x60}
      - {series: 'gatekeeper_reload_failed{instance="b"}', values: 1 1 0x58}
    alert_rule_test:
      - {alertname: GatekeeperReloadFailed, eval_time: 4m}
      - alertname: GatekeeperReloadFailed
        eval_time: 6m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations: {summary: "a refused its configuration, and enforces the one before."}
  - interval: 1m
    input_series:
      - {series: 'gatekeeper_observing{instance="a"}', values: 1x1500}
      - {series: 'gatekeeper_observing{instance="b"}', values: 1x600 0x900}
    alert_rule_test:
      - {alertname: GatekeeperOnlyObserving, eval_time: 23h}
      - alertname: GatekeeperOnlyObserving
        eval_time: 24h1m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations: {summary: "a lets through what its rules refuse."}
  - interval: 1m
    input_series:
      - {series: 'gatekeeper_failures_total{instance="a"}', values: 0+3x60}
      - {series: 'gatekeeper_failures_total{instance="b"}', values: 0+1x60}
      - {series: 'gatekeeper_crossings_total{kind="http",decision="allow",instance="a"}', values: 0+10x60}
      - {series: 'gatekeeper_crossings_total{kind="http",decision="allow",instance="b"}', values: 0+10x60}
    alert_rule_test:
      - {alertname: GatekeeperUpstreamsFailing, eval_time: 5m}
      - alertname: GatekeeperUpstreamsFailing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations: {summary: "Over a fifth of what a allows does not get through."}
  - interval: 1m
    input_series:
      - {series: 'gatekeeper_outbox_oldest_seconds{instance="a"}', values: 0+60x60}
      - {series: 'gatekeeper_outbox_oldest_seconds{instance="b"}', values: 30x60}
    alert_rule_test:
      - {alertname: GatekeeperMessagesStuck, eval_time: 9m}
      - alertname: GatekeeperMessagesStuck
        eval_time: 11m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations: {summary: "A message from a has not reached its channel for ten minutes."}
  - interval: 1m
    input_series:
      - {series: 'gatekeeper_hub_replicas{instance="a"}', values: 0x60}
      - {series: 'gatekeeper_hub_replicas{instance="b"}', values: 2 1x60}
    alert_rule_test:
      - {alertname: GatekeeperHubUnreachable, eval_time: 4m}
      - alertname: GatekeeperHubUnreachable
        eval_time: 6m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations: {summary: "a cannot reach the hub, so its requests and alerts wait."}
  - interval: 1m
    input_series:
      - {series: 'gatekeeper_export_up{destination="store",instance="a"}', values: 0x60}
      - {series: 'gatekeeper_export_up{destination="store",instance="b"}', values: 0x5 1x55}
    alert_rule_test:
      - {alertname: GatekeeperExportFailing, eval_time: 9m}
      - alertname: GatekeeperExportFailing
        eval_time: 11m
        exp_alerts:
          - exp_labels: {instance: a, destination: store, severity: warning}
            exp_annotations: {summary: "a cannot send its records to store."}
  - interval: 1m
    input_series:
      - {series: 'gatekeeper_export_lag_seconds{destination="store",instance="a"}', values: 0+60x60}
      - {series: 'gatekeeper_export_lag_seconds{destination="store",instance="b"}', values: 5x60}
    alert_rule_test:
      - {alertname: GatekeeperExportBehind, eval_time: 29m}
      - alertname: GatekeeperExportBehind
        eval_time: 31m
        exp_alerts:
          - exp_labels: {instance: a, destination: store, severity: warning}
            exp_annotations: {summary: "Records on a have waited half an hour for store."}
  - interval: 1m
    input_series:
      - {series: 'gatekeeper_export_rejected_records_total{destination="store",instance="a"}', values: 0 0 2x60}
      - {series: 'gatekeeper_export_rejected_records_total{destination="store",instance="b"}', values: 2x60}
    alert_rule_test:
      - {alertname: GatekeeperExportRejected, eval_time: 20m}
      - alertname: GatekeeperExportRejected
        eval_time: 3m
        exp_alerts:
          - exp_labels: {instance: a, destination: store, severity: warning}
            exp_annotations: {summary: "store refused records from a, so its copy has gaps."}
  - interval: 1m
    input_series:
      - {series: 'gatekeeper_approvals_pending{instance="a"}', values: 1x60}
      - {series: 'gatekeeper_approvals_pending{instance="b"}', values: 1x20 0 1x40}
    alert_rule_test:
      - {alertname: GatekeeperApprovalsWaiting, eval_time: 29m}
      - alertname: GatekeeperApprovalsWaiting
        eval_time: 31m
        exp_alerts:
          - exp_labels: {instance: a, severity: info}
            exp_annotations: {summary: "Requests on a wait for a person."}
