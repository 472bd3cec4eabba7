# Recording and alert rules. Each alert has a section in runbooks.md.
groups:
  - name: nfmend.records
    rules:
      - record: instance:nfmend_drift:increase1h
        expr: sum by (job, instance) (increase(nfmend_drift_total[1h]))
      # The "or" is for a daemon that is too old to count drills.
      - record: instance:nfmend_drift_without_drills:increase1h
        expr: |
          instance:nfmend_drift:increase1h
            - sum by (job, instance) (increase(nfmend_drill_drift_total[1h]))
          or instance:nfmend_drift:increase1h
      - record: instance:nfmend_recovery_seconds:p99_1h
        expr: |
          histogram_quantile(0.99,
            sum by (job, instance, le) (rate(nfmend_recovery_seconds_bucket[1h]))) >= 0
      - record: job:nfmend_nodes_out_of_sync:count
        expr: sum by (job) (1 - min by (job, instance) (nfmend_in_sync))
      - record: job:nfmend_nodes_broken:count
        expr: sum by (job) (nfmend_services_broken > bool 0)

  # Outage time: the time in which a node had a Service that did not work, drills left out.
  - name: nfmend.slo
    rules:
      - record: instance:nfmend_incident_outage_seconds:increase1h
        expr: sum by (job, instance) (increase(nfmend_outage_seconds_sum[1h]))
      - record: instance:nfmend_services_broken_seconds:increase1h
        expr: sum by (job, instance) (increase(nfmend_services_broken_seconds_total[1h]))
      # Incidents time a short outage, the tracer times one that nfmend does not repair, and both
      # time a long one that it repairs. So this takes the greater of the two, not their sum. An
      # incident adds its whole outage when it ends, which can be more than the hour.
      - record: instance:nfmend_outage_seconds:1h
        expr: |
          clamp(
            (
              instance:nfmend_services_broken_seconds:increase1h
                > instance:nfmend_incident_outage_seconds:increase1h
              or instance:nfmend_incident_outage_seconds:increase1h
            ) - (
              sum by (job, instance) (increase(nfmend_drill_outage_seconds_total[1h]))
              or 0 * instance:nfmend_incident_outage_seconds:increase1h
            ),
          0, 3600)
      # One sample at each full hour. The "or" stands in until a node's first full hour.
      - record: instance:nfmend_outage_seconds:30d
        expr: |
          sum_over_time(instance:nfmend_outage_seconds:1h[30d:1h])
          or instance:nfmend_outage_seconds:1h
      - record: instance:nfmend_observed_seconds:30d
        expr: |
          3600 * count_over_time(instance:nfmend_outage_seconds:1h[30d:1h])
          or 3600 + 0 * instance:nfmend_outage_seconds:1h
      - record: instance:nfmend_availability:ratio30d
        expr: 1 - instance:nfmend_outage_seconds:30d / instance:nfmend_observed_seconds:30d
      - record: job:nfmend_outage_seconds:1h
        expr: sum by (job) (instance:nfmend_outage_seconds:1h)
      - record: job:nfmend_outage_seconds:30d
        expr: sum by (job) (instance:nfmend_outage_seconds:30d)
      - record: job:nfmend_availability:ratio30d
        expr: 1 - job:nfmend_outage_seconds:30d / sum by (job) (instance:nfmend_observed_seconds:30d)

  - name: nfmend.alerts
    rules:
      # The only alert that pages. A pause and audit mode do not silence it.
      - alert: NfmendServicesBroken
        expr: nfmend_services_broken > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "New connections on {{ $labels.instance }} cannot get through to {{ $value }} of its Service addresses and node ports."
          runbook: dashboards/runbooks.md#nfmendservicesbroken
      - alert: NfmendTracerDown
        expr: nfmend_tracer_up == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "nfmend on {{ $labels.instance }} cannot tell whether Services work."
          runbook: dashboards/runbooks.md#nfmendtracerdown
      - alert: NfmendOutOfSync
        expr: nfmend_in_sync == 0 unless on (job, instance) nfmend_paused == 1
        for: 2m
        labels: {severity: warning}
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
        expr: instance:nfmend_drift_without_drills:increase1h > 10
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
