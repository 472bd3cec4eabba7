# Recording and alert rules. Each alert has a section in runbooks.md.
groups:
  - name: nfmend.records
    rules:
      - record: instance:nfmend_drift:increase1h
        expr: sum by (job, instance) (increase(nfmend_drift_total[1h]))
      - record: instance:nfmend_recovery_seconds:p99_1h
        expr: |
          histogram_quantile(0.99,
            sum by (job, instance, le) (rate(nfmend_recovery_seconds_bucket[1h]))) >= 0
      - record: job:nfmend_nodes_out_of_sync:count
        expr: sum by (job) (1 - min by (job, instance) (nfmend_in_sync))

  - name: nfmend.alerts
    rules:
      - alert: NfmendOutOfSync
        expr: nfmend_in_sync == 0 unless on (job, instance) nfmend_paused == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The rules of {{ $labels.owner }} on {{ $labels.instance }} are damaged and not repaired."
          runbook: dashboards/runbooks.md#nfmendoutofsync
      - alert: NfmendRepairsRefused
        expr: increase(nfmend_repairs_total{result="refused"}[10m]) > 2
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The kernel on {{ $labels.instance }} keeps refusing repairs."
          runbook: dashboards/runbooks.md#nfmendrepairsrefused
      - alert: NfmendFighting
        expr: max_over_time(nfmend_fighting[5m]) == 1
        for: 6m
        labels: {severity: warning}
        annotations:
          summary: "A program on {{ $labels.instance }} keeps undoing repairs."
          runbook: dashboards/runbooks.md#nfmendfighting
      - alert: NfmendFrequentDrift
        expr: instance:nfmend_drift:increase1h > 10
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Something on {{ $labels.instance }} damages the rules again and again."
          runbook: dashboards/runbooks.md#nfmendfrequentdrift
      - alert: NfmendSlowRecovery
        expr: instance:nfmend_recovery_seconds:p99_1h > 10
        for: 5m
        labels: {severity: info}
        annotations:
          summary: "Repairs on {{ $labels.instance }} took over 10 s."
          runbook: dashboards/runbooks.md#nfmendslowrecovery
      - alert: NfmendStoodDown
        expr: nfmend_stood_down == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.owner }} is gone from {{ $labels.instance }}, so its rules are not repaired."
          runbook: dashboards/runbooks.md#nfmendstooddown
      - alert: NfmendPausedLong
        expr: nfmend_paused == 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "nfmend on {{ $labels.instance }} has been paused for over an hour."
          runbook: dashboards/runbooks.md#nfmendpausedlong
      - alert: NfmendDown
        expr: up{job="nfmend"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "nfmend on {{ $labels.instance }} cannot be scraped."
          runbook: dashboards/runbooks.md#nfmenddown
      - alert: NfmendNotReady
        expr: nfmend_ready == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "nfmend on {{ $labels.instance }} cannot watch everything that it guards."
          runbook: dashboards/runbooks.md#nfmendnotready
      - alert: NfmendStandbyUnavailable
        expr: nfmend_standby_state{state="unavailable"} == 1
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "The standby on {{ $labels.instance }} is asked for but not in place."
          runbook: dashboards/runbooks.md#nfmendstandbyunavailable
      - alert: NfmendApiUnsynced
        expr: nfmend_api_synced == 0 and nfmend_api_configured == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "nfmend on {{ $labels.instance }} cannot use the Kubernetes API."
          runbook: dashboards/runbooks.md#nfmendapiunsynced
      - alert: NfmendConfigInvalid
        expr: nfmend_config_valid == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The config file on {{ $labels.instance }} is bad, and nfmend could not start with it."
          runbook: dashboards/runbooks.md#nfmendconfiginvalid
      - alert: NfmendCannotSave
        expr: increase(nfmend_save_failures_total[15m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "nfmend on {{ $labels.instance }} cannot write to its state directory."
          runbook: dashboards/runbooks.md#nfmendcannotsave
