# Recording and alert rules. Each alert has a section in runbooks.md. To make each
# runbook_url a link, put the address where you serve that file in place of its path.
groups:
  - name: nfmend.records
    rules:
      - record: instance:nfmend_drift:increase1h
        expr: sum by (job, instance) (increase(nfmend_drift_total[1h]))
      - record: instance:nfmend_drift_without_drills:increase1h
        expr: |
          instance:nfmend_drift:increase1h
            - sum by (job, instance) (increase(nfmend_drill_drift_total[1h]))
      # One reload is one incident, but drift of several owners and kinds.
      - record: instance:nfmend_incidents:increase1h
        expr: round(sum by (job, instance) (increase(nfmend_writer_incidents_total[1h])))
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
      - record: instance:nfmend_outage_seconds:1h
        expr: clamp_max(sum by (job, instance) (increase(nfmend_downtime_seconds_total[1h])), 3600)
      - record: instance:nfmend_outage_seconds:since_full_hour
        expr: |
          sum by (job, instance) (
            nfmend_downtime_seconds_total - last_over_time(nfmend_downtime_seconds_total[1h:1h]) >= 0
            or 0 * nfmend_downtime_seconds_total
          )
      # One sample at each full hour, and the time since. The "or" stands in until a node's first.
      - record: instance:nfmend_outage_seconds:30d
        expr: |
          sum_over_time(instance:nfmend_outage_seconds:1h[30d:1h])
            + instance:nfmend_outage_seconds:since_full_hour
          or sum_over_time(instance:nfmend_outage_seconds:1h[30d:1h])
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
          runbook_url: dashboards/runbooks.md#nfmendservicesbroken
      - alert: NfmendServicesDegraded
        expr: nfmend_services_degraded > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "On {{ $labels.instance }}, {{ $value }} Service addresses and node ports have lost some of their endpoints."
          runbook_url: dashboards/runbooks.md#nfmendservicesdegraded
      - alert: NfmendPathBroken
        expr: nfmend_paths_broken{path!="probe"} > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Traffic of the kind {{ $labels.path }} is cut off on {{ $labels.instance }}."
          runbook_url: dashboards/runbooks.md#nfmendpathbroken
      - alert: NfmendProbeFailsHere
        expr: nfmend_probe_up == 0 and on (job, name) avg by (job, name) (nfmend_probe_up) >= 0.5
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot reach {{ $labels.name }}, though other nodes can."
          runbook_url: dashboards/runbooks.md#nfmendprobefailshere
      - alert: NfmendProbeFailsEverywhere
        expr: avg by (job, name) (nfmend_probe_up) < 0.5
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Most nodes cannot reach {{ $labels.name }}."
          runbook_url: dashboards/runbooks.md#nfmendprobefailseverywhere
      - alert: NfmendFirewallLost
        expr: increase(nfmend_lost_blocking_rules_total[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: "A flush on {{ $labels.instance }} took firewall rules that blocked traffic, and nfmend does not restore those."
          runbook_url: dashboards/runbooks.md#nfmendfirewalllost
      - alert: NfmendTracerDown
        expr: nfmend_tracer_up == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "nfmend on {{ $labels.instance }} cannot tell whether Services work."
          runbook_url: dashboards/runbooks.md#nfmendtracerdown
      - alert: NfmendOutOfSync
        expr: nfmend_in_sync == 0 unless on (job, instance) nfmend_paused == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The rules of {{ $labels.owner }} on {{ $labels.instance }} are damaged and not repaired."
          runbook_url: dashboards/runbooks.md#nfmendoutofsync
      - alert: NfmendRepairsRefused
        expr: increase(nfmend_repairs_total{result="refused"}[10m]) > 2
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The kernel on {{ $labels.instance }} keeps refusing repairs."
          runbook_url: dashboards/runbooks.md#nfmendrepairsrefused
      - alert: NfmendRestartedKubeProxy
        expr: increase(nfmend_resyncs_total{method=~"restart|command"}[30m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "nfmend on {{ $labels.instance }} has restarted kube-proxy."
          runbook_url: dashboards/runbooks.md#nfmendrestartedkubeproxy
      - alert: NfmendResyncInVain
        expr: nfmend_resync_in_vain == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "A resync has not mended kube-proxy's rules on {{ $labels.instance }}."
          runbook_url: dashboards/runbooks.md#nfmendresyncinvain
      - alert: NfmendFighting
        expr: max_over_time(nfmend_fighting[5m]) == 1
        for: 6m
        labels: {severity: warning}
        annotations:
          summary: "A program on {{ $labels.instance }} keeps undoing repairs."
          runbook_url: dashboards/runbooks.md#nfmendfighting
      - alert: NfmendFrequentDrift
        expr: instance:nfmend_incidents:increase1h > 10
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Something on {{ $labels.instance }} damages the rules again and again."
          runbook_url: dashboards/runbooks.md#nfmendfrequentdrift
      - alert: NfmendSlowRecovery
        expr: instance:nfmend_recovery_seconds:p99_1h > 10
        for: 5m
        labels: {severity: info}
        annotations:
          summary: "Repairs on {{ $labels.instance }} took over 10 s."
          runbook_url: dashboards/runbooks.md#nfmendslowrecovery
      - alert: NfmendStoodDown
        expr: nfmend_stood_down == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.owner }} is gone from {{ $labels.instance }}, so its rules are not repaired."
          runbook_url: dashboards/runbooks.md#nfmendstooddown
      - alert: NfmendPausedLong
        expr: nfmend_paused == 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "nfmend on {{ $labels.instance }} has been paused for over an hour."
          runbook_url: dashboards/runbooks.md#nfmendpausedlong
      - alert: NfmendDown
        expr: up{job="nfmend"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "nfmend on {{ $labels.instance }} cannot be scraped."
          runbook_url: dashboards/runbooks.md#nfmenddown
      - alert: NfmendNotReady
        expr: nfmend_ready == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "nfmend on {{ $labels.instance }} cannot watch everything that it guards."
          runbook_url: dashboards/runbooks.md#nfmendnotready
      - alert: NfmendStandbyUnavailable
        expr: nfmend_standby_state{state="unavailable"} == 1
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "The standby on {{ $labels.instance }} is asked for but not in place."
          runbook_url: dashboards/runbooks.md#nfmendstandbyunavailable
      - alert: NfmendApiUnsynced
        expr: nfmend_api_synced == 0 and nfmend_api_configured == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "nfmend on {{ $labels.instance }} cannot use the Kubernetes API."
          runbook_url: dashboards/runbooks.md#nfmendapiunsynced
      - alert: NfmendConfigInvalid
        expr: nfmend_config_valid == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The config file on {{ $labels.instance }} is bad, and nfmend could not start with it."
          runbook_url: dashboards/runbooks.md#nfmendconfiginvalid
      - alert: NfmendCannotSave
        expr: increase(nfmend_save_failures_total[15m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "nfmend on {{ $labels.instance }} cannot write to its state directory."
          runbook_url: dashboards/runbooks.md#nfmendcannotsave
