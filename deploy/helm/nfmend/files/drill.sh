#!/bin/sh
# Drills COUNT nodes, one at a time, and stops at the first failure. It picks them at random among
# those that match NODE_SELECTOR, are not cordoned, and have a ready pod that matches POD_SELECTOR in
# NAMESPACE. Each gets every one of SCENARIOS. The arguments go to `nfmend drill`.
#
# Exits with 0 if all passed, 1 if one failed, and 2 if one could not run.
set -eu
: "${NAMESPACE:?}" "${POD_SELECTOR:?}" "${NODE_SELECTOR:?}" "${COUNT:?}" "${SCENARIOS:?}"

stop() {
  echo "Stopped: $2" >&2
  exit "$1"
}

nfmend_in_pod() { kubectl --namespace "$NAMESPACE" exec "$pod" --container nfmend -- nfmend "$@"; }

nodes=$(kubectl get nodes --selector "$NODE_SELECTOR" --field-selector spec.unschedulable=false \
  --output 'jsonpath={range .items[*]}node {.metadata.name}{"\n"}{end}') ||
  stop 2 "cannot list the nodes; check that drills.image has kubectl, and the chart's api values"
ready='{.status.conditions[?(@.type=="Ready")].status}'
pods=$(kubectl --namespace "$NAMESPACE" get pods --selector "$POD_SELECTOR" \
  --output "jsonpath={range .items[*]}pod {.spec.nodeName} {.metadata.name} $ready{\"\\n\"}{end}") ||
  stop 2 "cannot list the pods in $NAMESPACE; check the chart's api values"

chosen=$(printf '%s\n' "$nodes" "$pods" | awk '
  BEGIN { srand() }
  $1 == "node" { selected[$2] = 1 }
  $1 == "pod" && selected[$2] && $4 == "True" { printf "%.6f %s/%s\n", rand(), $2, $3 }
' | sort | head -n "$COUNT" | awk '{ print $2 }')
[ -n "$chosen" ] ||
  stop 2 "no uncordoned node with the labels $NODE_SELECTOR has a ready nfmend pod; check drills.nodeSelector"

for target in $chosen; do
  node=${target%/*} pod=${target#*/}
  echo "== $node: status"
  nfmend_in_pod status || stop 2 "$node is not in sync, or its pod $pod does not answer; it was not drilled"
  for scenario in $SCENARIOS; do
    echo "== $node: $scenario"
    status=0
    nfmend_in_pod drill "$scenario" --yes "$@" || status=$?
    case $status in
      0) ;;
      1) stop 1 "$scenario failed on $node; see \`nfmend incidents\` in the pod $pod" ;;
      *) stop 2 "$scenario could not run on $node, for the reason above" ;;
    esac
  done
done
echo "No drill failed."
