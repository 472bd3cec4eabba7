#!/bin/bash
# Checks what the chart renders, and its drill script against a mock kubectl. Needs no cluster.
set -euo pipefail
cd "$(dirname "$0")/.."
# shellcheck source=scripts/install-lib
. scripts/install-lib
need_helm

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
chart=$work/nfmend out=$work/out
cp -RL deploy/helm/nfmend "$chart"
drills=drills.image=example/kubectl,drills.nodeSelector.drill=true

fail() {
  cat "$out" >&2
  say "FAILED at line ${BASH_LINENO[-2]} of $0: $*"
  exit 1
}
has() { grep -qF -- "$1" "$out" || fail "no '$1' in the output"; }
lacks() { ! grep -qF -- "$1" "$out" || fail "'$1' is in the output"; }
same() { [ "$1" = "$2" ] || fail "got '$1', expected '$2'"; }

# run_helm COMMAND VALUES [FLAG...]
run_helm() { helm "$1" "$chart" --set "image.repository=example/nfmend,$2" "${@:3}" >"$out" 2>&1; }
render() { run_helm template "$@" || fail "helm refuses $1"; }
# refuses VALUES REASON
refuses() {
  ! run_helm template "$1" || fail "helm accepts $1"
  has "$2"
}

# A release gives the chart the binary's version, so the source must agree.
version=$(sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
helm show chart "$chart" >"$out"
has "appVersion: $version"

for values in audit=false "$drills,drills.inTest=true,drills.schedule=@daily,config=#"; do
  run_helm lint "$values" --strict --kube-version 1.34.0 || fail "helm lint fails"
done
refuses audti=true audti
refuses drills.shedule=@daily shedule
refuses drills.count=0 count
refuses 'drills.scenarios={--json}' scenarios
refuses drills.schedule=@daily,drills.image=kubectl 'set drills.nodeSelector'
refuses drills.inTest=true,drills.nodeSelector.drill=true 'set drills.image'

# By default nothing drills or may exec, and `helm test` asks for the status.
render audit=false
has 'args: [status, --fail-if-paused]'
for text in 'kind: Job' 'kind: CronJob' pods/exec drill.sh; do lacks "$text"; done
render audit=false --show-only templates/daemonset.yaml
has 'seLinuxOptions: {"type":"spc_t"}'
for text in /var/log initContainers; do lacks "$text"; done

# The config is part of the pods, so a change of it goes through the rolling update.
render 'audit=true,config=proxy_lag = "1s",minReadySeconds=60,podLabels.team=net,logLevel=debug' \
  --set 'extraEnv[0].name=EXTRA,extraEnv[0].value=yes' --show-only templates/daemonset.yaml
for text in 'config.toml: "audit = true' 'proxy_lag' 'minReadySeconds: 60' 'team: net' 'value: "debug"' \
  'name: EXTRA'; do
  has "$text"
done

# One pool enforces. Every alternative of the others' affinity leaves it out, and the pool's does not.
zones='[{"matchExpressions":[{"key":"zone","operator":"Exists"}]},{"matchFields":[]}]'
affinity='{"nodeAffinity":{"requiredDuringSchedulingIgnoredDuringExecution":{"nodeSelectorTerms":'$zones'}}}'
render audit=true,enforceOn.pool=canary --set-json "affinity=$affinity" --show-only templates/daemonset.yaml
same "$(grep -oE 'audit = \w+|"pool":"canary"|"zone"|NotIn' "$out" | paste -sd,)" \
  'audit = false,"pool":"canary","zone",audit = true,"zone",NotIn,NotIn'
render audit=false,enforceOn.pool=canary
same "$(grep -c 'kind: DaemonSet' "$out")" 1
refuses enforceOn.a=1,enforceOn.b=2 enforceOn

render prometheusRule.enabled=true,prometheusRule.runbookUrl=https://docs.example/runbooks
has 'runbook_url: https://docs.example/runbooks#nfmenddown'

# The hook checks the whole file that the pods would get.
render 'audit=true,config=proxy_lag = "1s"' --show-only templates/check-config.yaml
has 'helm.sh/hook: pre-install,pre-upgrade'
has 'hook-succeeded,hook-failed'
has 'config.toml: "audit = true\nstandby = \"auto\"\nproxy_lag = \"1s\""'
has 'args: [run, --check-config, --config, /etc/nfmend/config.toml]'

# Only the daemon's pods may match its selector.
render "$drills,drills.inTest=true,drills.schedule=@daily,config=#" \
  --show-only templates/drills.yaml --show-only templates/check-config.yaml
same "$(grep -c 'app.kubernetes.io/name: nfmend$' "$out")" 0

several="$drills,drills.count=3,drills.scenarios={flush-nat,wipe-all},drills.flags={--rounds=2}"
render "$several,drills.schedule=@daily" --kube-version 1.30.0
for text in 'kind: CronJob' 'concurrencyPolicy: Forbid' 'backoffLimit: 0' 'COUNT, value: "3"' \
  'SCENARIOS, value: "flush-nat wipe-all"' 'NODE_SELECTOR, value: "drill=true"' \
  'args: ["--rounds=2"]' 'kind: ValidatingAdmissionPolicy'; do
  has "$text"
done
lacks test-drill
render "$several,drills.inTest=true,api.server=https://192.0.2.1:6443" --kube-version 1.29.0
for text in 'COUNT, value: "1"' 'SCENARIOS, value: "flush-nat"' 'server: "https://192.0.2.1:6443"'; do
  has "$text"
done
for text in 'kind: CronJob' ValidatingAdmissionPolicy /etc/kube-proxy; do lacks "$text"; done

# `helm upgrade --reuse-values` from a chart without these values.
sed -i '/^\(enforceOn\|logLevel\|extraEnv\|hostBinaryDirectory\|podLabels\|affinity\|minReadySeconds\):/d' \
  "$chart/values.yaml"
sed -i '/^\(drills\|seLinuxOptions\|jobTolerations\):/,/^[a-z]*$\|^podAnnotations/{/^podAnnotations/!d}' \
  "$chart/values.yaml"
render audit=false
lacks spc_t
render "$drills,drills.schedule=@daily"
has 'SCENARIOS, value: "flush-nat"'

# drill STATUS [VARIABLE=VALUE...]: runs the script, which must exit with STATUS.
calls=$work/calls
drill() {
  local status=0
  : >"$calls"
  env PATH="$PWD/tests/chart:$PATH" CALLS="$calls" NAMESPACE=system POD_SELECTOR=app=nfmend \
    NODE_SELECTOR=drill=yes COUNT=9 SCENARIOS='flush-nat wipe-all' "${@:2}" \
    sh "$chart/files/drill.sh" --rounds=2 >"$out" 2>&1 || status=$?
  same "$status" "$1"
}
pods() { cut -d' ' -f1 "$calls" | uniq; }

# Only ready pods on selected nodes, and each to its end before the next.
drill 0
same "$(pods | sort | xargs)" 'pod-a pod-b pod-c'
same "$(sed -n 's/^pod-b nfmend //p' "$calls" | paste -sd,)" \
  'status,drill flush-nat --yes --rounds=2,drill wipe-all --yes --rounds=2'
drill 0 COUNT=2
same "$(pods | wc -l)" 2

# A failure, a refusal and a node that is out of sync each end the run at once.
drill 1 FAIL='drill flush-nat' FAIL_STATUS=1
same "$(wc -l <"$calls")" 2
has "flush-nat failed on $(pods | cut -d- -f2)"
drill 2 FAIL='drill wipe-all' FAIL_STATUS=2
same "$(wc -l <"$calls")" 3
has 'wipe-all could not run'
drill 2 FAIL='nfmend status' FAIL_STATUS=1
same "$(wc -l <"$calls")" 1

# Drilling nothing is not a pass.
drill 2 NODE_SELECTOR=drill=typo
has 'check drills.nodeSelector'
for list in nodes pods; do
  drill 2 FAIL="get $list" FAIL_STATUS=1
  has "cannot list the $list"
  same "$(pods)" ''
done
echo "The chart's checks pass."
