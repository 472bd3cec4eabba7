# promtool test rules dashboards/rules.test.yaml
# In each case node "bad" must alert, and node "good", which comes close, must not.
rule_files: [rules.yaml]
evaluation_interval: 1m
tests:
  - name: NfmendServicesBroken
    interval: 1m
    input_series:
      - series: nfmend_services_broken{job="nfmend",instance="bad"}
        values: 0x10 4x60
      - series: nfmend_services_broken{job="nfmend",instance="good"}
        values: 0x28 4 0x40
      - series: nfmend_services_broken{job="nfmend",instance="paused"}
        values: 0x10 1x60
      - series: nfmend_paused{job="nfmend",instance="paused"}
        values: 1x70
      - series: nfmend_services_broken{job="nfmend",instance="audit"}
        values: 0x10 2x60
      - series: nfmend_audit{job="nfmend",instance="audit"}
        values: 1x70
    alert_rule_test:
      - {eval_time: 9m, alertname: NfmendServicesBroken}
      - eval_time: 29m
        alertname: NfmendServicesBroken
        exp_alerts:
          - exp_labels: {severity: critical, job: nfmend, instance: bad}
            exp_annotations:
              summary: "New connections on bad cannot get through to 4 of its Service addresses and node ports."
              runbook_url: dashboards/runbooks.md#nfmendservicesbroken
          - exp_labels: {severity: critical, job: nfmend, instance: paused}
            exp_annotations:
              summary: "New connections on paused cannot get through to 1 of its Service addresses and node ports."
              runbook_url: dashboards/runbooks.md#nfmendservicesbroken
          - exp_labels: {severity: critical, job: nfmend, instance: audit}
            exp_annotations:
              summary: "New connections on audit cannot get through to 2 of its Service addresses and node ports."
              runbook_url: dashboards/runbooks.md#nfmendservicesbroken
    promql_expr_test:
      - expr: job:nfmend_nodes_broken:count
        eval_time: 9m
        exp_samples:
          - {labels: 'job:nfmend_nodes_broken:count{job="nfmend"}', value: 0}
      - expr: job:nfmend_nodes_broken:count
        eval_time: 40m
        exp_samples:
          - {labels: 'job:nfmend_nodes_broken:count{job="nfmend"}', value: 3}
  - name: NfmendFirewallLost
    interval: 1m
    input_series:
      - series: nfmend_lost_blocking_rules_total{job="nfmend",instance="bad"}
        values: 0x10 3x70
      - series: nfmend_lost_blocking_rules_total{job="nfmend",instance="good"}
        values: 0x80
    alert_rule_test:
      - {eval_time: 9m, alertname: NfmendFirewallLost}
      - eval_time: 11m
        alertname: NfmendFirewallLost
        exp_alerts:
          - exp_labels: {severity: warning, job: nfmend, instance: bad}
            exp_annotations:
              summary: "A flush on bad took firewall rules that blocked traffic, and nfmend does not restore those."
              runbook_url: dashboards/runbooks.md#nfmendfirewalllost
      - {eval_time: 75m, alertname: NfmendFirewallLost}
  - name: NfmendServicesDegraded
    interval: 1m
    input_series:
      - series: nfmend_services_degraded{job="nfmend",instance="bad"}
        values: 0x10 3x60
      - series: nfmend_services_degraded{job="nfmend",instance="good"}
        values: 0x28 3x1 0x40
    alert_rule_test:
      - {eval_time: 9m, alertname: NfmendServicesDegraded}
      - eval_time: 30m
        alertname: NfmendServicesDegraded
        exp_alerts:
          - exp_labels: {severity: warning, job: nfmend, instance: bad}
            exp_annotations:
              summary: "On bad, 3 Service addresses and node ports have lost some of their endpoints."
              runbook_url: dashboards/runbooks.md#nfmendservicesdegraded
  - name: NfmendPathBroken
    interval: 1m
    input_series:
      - series: nfmend_paths_broken{job="nfmend",instance="bad",path="egress"}
        values: 0x10 1x60
      - series: nfmend_paths_broken{job="nfmend",instance="good",path="egress"}
        values: 0x28 1x1 0x40
      - series: nfmend_paths_broken{job="nfmend",instance="good",path="probe"}
        values: 1x70
    alert_rule_test:
      - {eval_time: 9m, alertname: NfmendPathBroken}
      - eval_time: 30m
        alertname: NfmendPathBroken
        exp_alerts:
          - exp_labels: {severity: warning, job: nfmend, instance: bad, path: egress}
            exp_annotations:
              summary: "Traffic of the kind egress is cut off on bad."
              runbook_url: dashboards/runbooks.md#nfmendpathbroken
  - name: NfmendProbeFailsHere
    interval: 1m
    input_series:
      - series: nfmend_probe_up{job="nfmend",instance="bad",name="a/here"}
        values: 1x10 0x60
      - series: nfmend_probe_up{job="nfmend",instance="good",name="a/here"}
        values: 1x70
      - series: nfmend_probe_up{job="nfmend",instance="third",name="a/here"}
        values: 1x70
      - series: nfmend_probe_up{job="nfmend",instance="bad",name="a/all"}
        values: 1x10 0x60
      - series: nfmend_probe_up{job="nfmend",instance="good",name="a/all"}
        values: 1x10 0x60
    alert_rule_test:
      - {eval_time: 9m, alertname: NfmendProbeFailsHere}
      - eval_time: 30m
        alertname: NfmendProbeFailsHere
        exp_alerts:
          - exp_labels: {severity: warning, job: nfmend, instance: bad, name: a/here}
            exp_annotations:
              summary: "bad cannot reach a/here, though other nodes can."
              runbook_url: dashboards/runbooks.md#nfmendprobefailshere
  - name: NfmendProbeFailsEverywhere
    interval: 1m
    input_series:
      - series: nfmend_probe_up{job="nfmend",instance="bad",name="a/here"}
        values: 1x10 0x60
      - series: nfmend_probe_up{job="nfmend",instance="good",name="a/here"}
        values: 1x70
      - series: nfmend_probe_up{job="nfmend",instance="third",name="a/here"}
        values: 1x70
      - series: nfmend_probe_up{job="nfmend",instance="bad",name="a/all"}
        values: 1x10 0x60
      - series: nfmend_probe_up{job="nfmend",instance="good",name="a/all"}
        values: 1x10 0x60
    alert_rule_test:
      - {eval_time: 9m, alertname: NfmendProbeFailsEverywhere}
      - eval_time: 30m
        alertname: NfmendProbeFailsEverywhere
        exp_alerts:
          - exp_labels: {severity: warning, job: nfmend, name: a/all}
            exp_annotations:
              summary: "Most nodes cannot reach a/all."
              runbook_url: dashboards/runbooks.md#nfmendprobefailseverywhere
  - name: NfmendTracerDown
    interval: 1m
    input_series:
      - series: nfmend_tracer_up{job="nfmend",instance="bad"}
        values: 1x10 0x60
      - series: nfmend_tracer_up{job="nfmend",instance="good"}
        values: 1x27 0x2 1x40
    alert_rule_test:
      - {eval_time: 9m, alertname: NfmendTracerDown}
      - eval_time: 30m
        alertname: NfmendTracerDown
        exp_alerts:
          - exp_labels: {severity: warning, job: nfmend, instance: bad}
            exp_annotations:
              summary: "nfmend on bad cannot tell whether Services work."
              runbook_url: dashboards/runbooks.md#nfmendtracerdown
  - name: NfmendOutOfSync
    interval: 1m
    input_series:
      - series: nfmend_in_sync{job="nfmend",instance="bad",backend="nftables",owner="kube-proxy"}
        values: 1x10 0x60
      - series: nfmend_in_sync{job="nfmend",instance="good",backend="nftables",owner="kube-proxy"}
        values: 1x10 0 1x59
      - series: nfmend_in_sync{job="nfmend",instance="paused",backend="nftables",owner="kube-proxy"}
        values: 0x70
      - series: nfmend_paused{job="nfmend",instance="paused"}
        values: 1x70
    alert_rule_test:
      - {eval_time: 9m, alertname: NfmendOutOfSync}
      - eval_time: 30m
        alertname: NfmendOutOfSync
        exp_alerts:
          - exp_labels: {severity: warning, job: nfmend, instance: bad, backend: nftables, owner: kube-proxy}
            exp_annotations:
              summary: "The rules of kube-proxy on bad are damaged and not repaired."
              runbook_url: dashboards/runbooks.md#nfmendoutofsync
    promql_expr_test:
      - expr: job:nfmend_nodes_out_of_sync:count
        eval_time: 30m
        exp_samples: [{labels: 'job:nfmend_nodes_out_of_sync:count{job="nfmend"}', value: 2}]
  - name: NfmendRepairsRefused
    interval: 1m
    input_series:
      - series: nfmend_repairs_total{job="nfmend",instance="bad",backend="nftables",result="refused"}
        values: 0x10 1+1x60
      - series: nfmend_repairs_total{job="nfmend",instance="good",backend="nftables",result="refused"}
        values: 0x10 1x60
    alert_rule_test:
      - {eval_time: 9m, alertname: NfmendRepairsRefused}
      - eval_time: 30m
        alertname: NfmendRepairsRefused
        exp_alerts:
          - exp_labels: {severity: warning, job: nfmend, instance: bad, backend: nftables, result: refused}
            exp_annotations:
              summary: "The kernel on bad keeps refusing repairs."
              runbook_url: dashboards/runbooks.md#nfmendrepairsrefused
  - name: NfmendRestartedKubeProxy
    interval: 1m
    input_series:
      - series: nfmend_resyncs_total{job="nfmend",instance="bad",method="restart"}
        values: 0x10 1x60
      - series: nfmend_resyncs_total{job="nfmend",instance="good",method="canary"}
        values: 0x10 1x60
    alert_rule_test:
      - {eval_time: 9m, alertname: NfmendRestartedKubeProxy}
      - eval_time: 12m
        alertname: NfmendRestartedKubeProxy
        exp_alerts:
          - exp_labels: {severity: warning, job: nfmend, instance: bad, method: restart}
            exp_annotations:
              summary: "nfmend on bad has restarted kube-proxy."
              runbook_url: dashboards/runbooks.md#nfmendrestartedkubeproxy
      - {eval_time: 45m, alertname: NfmendRestartedKubeProxy}
  - name: NfmendResyncInVain
    interval: 1m
    input_series:
      - series: nfmend_resync_in_vain{job="nfmend",instance="bad"}
        values: 0x10 1x60
      - series: nfmend_resync_in_vain{job="nfmend",instance="good"}
        values: 0x28 1 0x40
    alert_rule_test:
      - {eval_time: 9m, alertname: NfmendResyncInVain}
      - eval_time: 29m
        alertname: NfmendResyncInVain
        exp_alerts:
          - exp_labels: {severity: warning, job: nfmend, instance: bad}
            exp_annotations:
              summary: "A resync has not mended kube-proxy's rules on bad."
              runbook_url: dashboards/runbooks.md#nfmendresyncinvain
  - name: NfmendFighting
    interval: 1m
    input_series:
      - series: nfmend_fighting{job="nfmend",instance="bad",backend="nftables",owner="kube-proxy"}
        values: 0x10 1x60
      - series: nfmend_fighting{job="nfmend",instance="good",backend="nftables",owner="kube-proxy"}
        values: 0x10 1 0x59
    alert_rule_test:
      - {eval_time: 9m, alertname: NfmendFighting}
      - eval_time: 30m
        alertname: NfmendFighting
        exp_alerts:
          - exp_labels: {severity: warning, job: nfmend, instance: bad, backend: nftables, owner: kube-proxy}
            exp_annotations:
              summary: "A program on bad keeps undoing repairs."
              runbook_url: dashboards/runbooks.md#nfmendfighting
  - name: NfmendFrequentDrift
    interval: 1m
    input_series:
      - series: nfmend_writer_incidents_total{job="nfmend",instance="bad",writer="reload.sh"}
        values: 0x10 5+5x60
      # Two reloads, each of which hit many owners and kinds.
      - series: nfmend_writer_incidents_total{job="nfmend",instance="good",writer="reload.sh"}
        values: 0x10 2x60
      - series: nfmend_drift_total{job="nfmend",instance="good",backend="nftables",owner="kube-proxy",kind="flushed"}
        values: 0x10 12x60
    alert_rule_test:
      - {eval_time: 9m, alertname: NfmendFrequentDrift}
      - eval_time: 30m
        alertname: NfmendFrequentDrift
        exp_alerts:
          - exp_labels: {severity: warning, job: nfmend, instance: bad}
            exp_annotations:
              summary: "Something on bad damages the rules again and again."
              runbook_url: dashboards/runbooks.md#nfmendfrequentdrift
  - name: NfmendSlowRecovery
    interval: 1m
    input_series:
      - series: nfmend_recovery_seconds_bucket{job="nfmend",instance="bad",le="10"}
        values: 0x70
      - series: nfmend_recovery_seconds_bucket{job="nfmend",instance="bad",le="30"}
        values: 0x10 1x60
      - series: nfmend_recovery_seconds_bucket{job="nfmend",instance="bad",le="+Inf"}
        values: 0x10 1x60
      - series: nfmend_recovery_seconds_bucket{job="nfmend",instance="good",le="10"}
        values: 0x10 1x60
      - series: nfmend_recovery_seconds_bucket{job="nfmend",instance="good",le="30"}
        values: 0x10 1x60
      - series: nfmend_recovery_seconds_bucket{job="nfmend",instance="good",le="+Inf"}
        values: 0x10 1x60
    alert_rule_test:
      - {eval_time: 9m, alertname: NfmendSlowRecovery}
      - eval_time: 30m
        alertname: NfmendSlowRecovery
        exp_alerts:
          - exp_labels: {severity: info, job: nfmend, instance: bad}
            exp_annotations:
              summary: "Repairs on bad took over 10 s."
              runbook_url: dashboards/runbooks.md#nfmendslowrecovery
  - name: NfmendStoodDown
    interval: 1m
    input_series:
      - series: nfmend_stood_down{job="nfmend",instance="bad",backend="nftables",owner="kube-proxy"}
        values: 0x10 1x60
      - series: nfmend_stood_down{job="nfmend",instance="good",backend="nftables",owner="kube-proxy"}
        values: 0x70
    alert_rule_test:
      - {eval_time: 9m, alertname: NfmendStoodDown}
      - eval_time: 30m
        alertname: NfmendStoodDown
        exp_alerts:
          - exp_labels: {severity: warning, job: nfmend, instance: bad, backend: nftables, owner: kube-proxy}
            exp_annotations:
              summary: "kube-proxy is gone from bad, so its rules are not repaired."
              runbook_url: dashboards/runbooks.md#nfmendstooddown
  - name: NfmendPausedLong
    interval: 1m
    input_series:
      - series: nfmend_paused{job="nfmend",instance="bad"}
        values: 0x10 1x90
      - series: nfmend_paused{job="nfmend",instance="good"}
        values: 0x10 1x15 0x75
    alert_rule_test:
      - {eval_time: 9m, alertname: NfmendPausedLong}
      - eval_time: 80m
        alertname: NfmendPausedLong
        exp_alerts:
          - exp_labels: {severity: warning, job: nfmend, instance: bad}
            exp_annotations:
              summary: "nfmend on bad has been paused for over an hour."
              runbook_url: dashboards/runbooks.md#nfmendpausedlong
  - name: NfmendDown
    interval: 1m
    input_series:
      - series: up{job="nfmend",instance="bad"}
        values: 1x10 0x60
      - series: up{job="nfmend",instance="good"}
        values: 1x10 0 1x59
    alert_rule_test:
      - {eval_time: 9m, alertname: NfmendDown}
      - eval_time: 30m
        alertname: NfmendDown
        exp_alerts:
          - exp_labels: {severity: warning, job: nfmend, instance: bad}
            exp_annotations:
              summary: "nfmend on bad cannot be scraped."
              runbook_url: dashboards/runbooks.md#nfmenddown
  - name: NfmendNotReady
    interval: 1m
    input_series:
      - series: nfmend_ready{job="nfmend",instance="bad"}
        values: 1x10 0x60
      - series: nfmend_ready{job="nfmend",instance="good"}
        values: 0 1x70
    alert_rule_test:
      - {eval_time: 9m, alertname: NfmendNotReady}
      - eval_time: 30m
        alertname: NfmendNotReady
        exp_alerts:
          - exp_labels: {severity: warning, job: nfmend, instance: bad}
            exp_annotations:
              summary: "nfmend on bad cannot watch everything that it guards."
              runbook_url: dashboards/runbooks.md#nfmendnotready
  - name: NfmendStandbyUnavailable
    interval: 1m
    input_series:
      - series: nfmend_standby_state{job="nfmend",instance="bad",state="unavailable"}
        values: 0x10 1x60
      - series: nfmend_standby_state{job="nfmend",instance="good",state="unavailable"}
        values: 0x70
    alert_rule_test:
      - {eval_time: 9m, alertname: NfmendStandbyUnavailable}
      - eval_time: 30m
        alertname: NfmendStandbyUnavailable
        exp_alerts:
          - exp_labels: {severity: info, job: nfmend, instance: bad, state: unavailable}
            exp_annotations:
              summary: "The standby on bad is asked for but not in place."
              runbook_url: dashboards/runbooks.md#nfmendstandbyunavailable
  - name: NfmendApiUnsynced
    interval: 1m
    input_series:
      - series: nfmend_api_synced{job="nfmend",instance="bad"}
        values: 1x10 0x60
      - series: nfmend_api_synced{job="nfmend",instance="good"}
        values: 1x10 0x3 1x57
      - series: nfmend_api_configured{job="nfmend",instance="bad"}
        values: 1x70
      - series: nfmend_api_configured{job="nfmend",instance="good"}
        values: 1x70
      - series: nfmend_api_synced{job="nfmend",instance="no-api"}
        values: 0x70
      - series: nfmend_api_configured{job="nfmend",instance="no-api"}
        values: 0x70
    alert_rule_test:
      - {eval_time: 9m, alertname: NfmendApiUnsynced}
      - eval_time: 30m
        alertname: NfmendApiUnsynced
        exp_alerts:
          - exp_labels: {severity: warning, job: nfmend, instance: bad}
            exp_annotations:
              summary: "nfmend on bad cannot use the Kubernetes API."
              runbook_url: dashboards/runbooks.md#nfmendapiunsynced
  - name: NfmendConfigInvalid
    interval: 1m
    input_series:
      - series: nfmend_config_valid{job="nfmend",instance="bad"}
        values: 1x10 0x60
      - series: nfmend_config_valid{job="nfmend",instance="good"}
        values: 1x70
    alert_rule_test:
      - {eval_time: 9m, alertname: NfmendConfigInvalid}
      - eval_time: 30m
        alertname: NfmendConfigInvalid
        exp_alerts:
          - exp_labels: {severity: warning, job: nfmend, instance: bad}
            exp_annotations:
              summary: "The config file on bad is bad, and nfmend could not start with it."
              runbook_url: dashboards/runbooks.md#nfmendconfiginvalid
  - name: NfmendCannotSave
    interval: 1m
    input_series:
      - series: nfmend_save_failures_total{job="nfmend",instance="bad",file="state"}
        values: 0x10 1+1x60
      - series: nfmend_save_failures_total{job="nfmend",instance="good",file="state"}
        values: 3x70
    alert_rule_test:
      - {eval_time: 9m, alertname: NfmendCannotSave}
      - eval_time: 30m
        alertname: NfmendCannotSave
        exp_alerts:
          - exp_labels: {severity: warning, job: nfmend, instance: bad, file: state}
            exp_annotations:
              summary: "nfmend on bad cannot write to its state directory."
              runbook_url: dashboards/runbooks.md#nfmendcannotsave
  - name: Outage time counts each second once, as soon as it has passed
    interval: 1m
    input_series:
      - series: nfmend_downtime_seconds_total{job="nfmend",instance="flushed"}
        values: 0x80 2x110
      # 40 minutes, on both sides of a full hour.
      - series: nfmend_downtime_seconds_total{job="nfmend",instance="blocked"}
        values: 0x100 60+60x39 2400x50
    promql_expr_test:
      - expr: round(instance:nfmend_outage_seconds:30d, 1)
        eval_time: 110m
        exp_samples:
          - {labels: '{job="nfmend",instance="flushed"}', value: 2}
          - {labels: '{job="nfmend",instance="blocked"}', value: 600}
      - expr: round(job:nfmend_outage_seconds:1h, 1)
        eval_time: 2h
        exp_samples:
          - {labels: '{job="nfmend"}', value: 1202}
      - expr: round(job:nfmend_outage_seconds:30d, 1)
        eval_time: 3h
        exp_samples:
          - {labels: '{job="nfmend"}', value: 2402}
      # In parts per million: 1 - 2400 s / 3 h, and 1 - 2402 s / (2 * 3 h).
      - expr: round(1e6 * instance:nfmend_availability:ratio30d{instance="blocked"}, 1)
        eval_time: 3h
        exp_samples:
          - {labels: '{job="nfmend",instance="blocked"}', value: 777778}
      - expr: round(1e6 * job:nfmend_availability:ratio30d, 1)
        eval_time: 3h
        exp_samples:
          - {labels: '{job="nfmend"}', value: 888796}
  - name: An hour holds at most an hour of outage, and a new node has figures
    interval: 1m
    input_series:
      - series: nfmend_downtime_seconds_total{job="nfmend",instance="long"}
        values: _x5 0x5 9000x20
    promql_expr_test:
      - expr: instance:nfmend_outage_seconds:30d
        eval_time: 30m
        exp_samples:
          - {labels: 'instance:nfmend_outage_seconds:30d{job="nfmend",instance="long"}', value: 3600}
      - expr: instance:nfmend_availability:ratio30d
        eval_time: 30m
        exp_samples:
          - {labels: 'instance:nfmend_availability:ratio30d{job="nfmend",instance="long"}', value: 0}
