# Prometheus alert rules. GatekeeperDown expects a scrape job named gatekeeper.
groups:
  - name: gatekeeper
    rules:
      - alert: GatekeeperDown
        expr: up{job="gatekeeper"} == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "The daemon on {{ $labels.instance }} does not answer."}
      - alert: GatekeeperUnhealthy
        expr: gatekeeper_healthy == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "A process on {{ $labels.instance }} is failing. See gatekeeper status."}
      - alert: GatekeeperCannotRecord
        expr: increase(gatekeeper_record_failures_total[5m]) > 0
        labels: {severity: critical}
        annotations: {summary: "Records cannot be written on {{ $labels.instance }}. Check the disk."}
      - alert: GatekeeperCriticalViolation
        expr: increase(gatekeeper_violations_total{severity="critical"}[5m]) > 0
        labels: {severity: critical}
        annotations: {summary: "A critical violation on {{ $labels.instance }}. See violations.jsonl."}
      - alert: GatekeeperPodsUnguarded
        expr: gatekeeper_pods_unguarded > 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "Pods run unguarded on {{ $labels.instance }}; `gatekeeper status` there names them."}
      - alert: GatekeeperDiskLow
        expr: gatekeeper_disk_low == 1
        for: 1m
        labels: {severity: warning}
        annotations: {summary: "The disk for the records on {{ $labels.instance }} is nearly full."}
      - alert: GatekeeperPodsWaiting
        expr: gatekeeper_pods_waiting > 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "Pods cannot start on {{ $labels.instance }}; `gatekeeper status` there says why."}
      - alert: GatekeeperWorkersRestarting
        expr: increase(gatekeeper_restarts_total[15m]) > 3
        labels: {severity: warning}
        annotations: {summary: "Workers on {{ $labels.instance }} keep being replaced."}
      - alert: GatekeeperReloadFailed
        expr: gatekeeper_reload_failed == 1
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} refused its configuration, and enforces the one before."}
      - alert: GatekeeperOnlyObserving
        expr: gatekeeper_observing == 1
        for: 24h
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} lets through what its rules refuse."}
      - alert: GatekeeperUpstreamsFailing
        expr: >-
          sum by (instance) (rate(gatekeeper_failures_total[10m]))
          / sum by (instance) (rate(gatekeeper_crossings_total{decision="allow"}[10m])) > 0.2
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Over a fifth of what {{ $labels.instance }} allows does not get through."}
      - alert: GatekeeperMessagesStuck
        expr: gatekeeper_outbox_oldest_seconds > 600
        labels: {severity: warning}
        annotations: {summary: "A message from {{ $labels.instance }} has not reached its channel for ten minutes."}
      - alert: GatekeeperHubUnreachable
        expr: gatekeeper_hub_replicas == 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} cannot reach the hub, so its requests and alerts wait."}
      - alert: GatekeeperExportFailing
        expr: gatekeeper_export_up == 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} cannot send its records to {{ $labels.destination }}."}
      - alert: GatekeeperExportBehind
        expr: gatekeeper_export_lag_seconds > 1800
        labels: {severity: warning}
        annotations: {summary: "Records on {{ $labels.instance }} have waited half an hour for {{ $labels.destination }}."}
      - alert: GatekeeperExportRejected
        expr: increase(gatekeeper_export_rejected_records_total[15m]) > 0
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.destination }} refused records from {{ $labels.instance }}, so its copy has gaps."}
      - alert: GatekeeperApprovalsWaiting
        expr: gatekeeper_approvals_pending > 0
        for: 30m
        labels: {severity: info}
        annotations: {summary: "Requests on {{ $labels.instance }} wait for a person."}
