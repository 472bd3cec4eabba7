# promtool test rules dashboards/rules.test.yaml
# In each case node "bad" must alert, and node "good", which comes close, must not.
rule_files: [rules.yaml]
evaluation_interval: 1m
tests:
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
          - exp_labels: {severity: critical, job: nfmend, instance: bad, backend: nftables, owner: kube-proxy}
            exp_annotations:
              summary: "The rules of kube-proxy on bad are damaged and not repaired."
              runbook: dashboards/runbooks.md#nfmendoutofsync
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
              runbook: dashboards/runbooks.md#nfmendrepairsrefused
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
              runbook: dashboards/runbooks.md#nfmendfighting
  - name: NfmendFrequentDrift
    interval: 1m
    input_series:
      - series: nfmend_drift_total{job="nfmend",instance="bad",backend="nftables",owner="kube-proxy",kind="flushed"}
        values: 0x10 5+5x60
      - series: nfmend_drift_total{job="nfmend",instance="good",backend="nftables",owner="kube-proxy",kind="flushed"}
        values: 0x10 2x60
    alert_rule_test:
      - {eval_time: 9m, alertname: NfmendFrequentDrift}
      - eval_time: 30m
        alertname: NfmendFrequentDrift
        exp_alerts:
          - exp_labels: {severity: warning, job: nfmend, instance: bad}
            exp_annotations:
              summary: "Something on bad damages the rules again and again."
              runbook: dashboards/runbooks.md#nfmendfrequentdrift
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
              runbook: dashboards/runbooks.md#nfmendslowrecovery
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
              runbook: dashboards/runbooks.md#nfmendstooddown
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
              runbook: dashboards/runbooks.md#nfmendpausedlong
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
              runbook: dashboards/runbooks.md#nfmenddown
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
              runbook: dashboards/runbooks.md#nfmendnotready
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
              runbook: dashboards/runbooks.md#nfmendstandbyunavailable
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
              runbook: dashboards/runbooks.md#nfmendapiunsynced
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
              runbook: dashboards/runbooks.md#nfmendconfiginvalid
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
              runbook: dashboards/runbooks.md#nfmendcannotsave
