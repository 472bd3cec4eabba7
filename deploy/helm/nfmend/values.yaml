image:
  # A published chart names its own image. From the source, push deploy/Containerfile's somewhere.
  repository: ""
  # The default is the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The `kubernetes` ClusterIP depends on the rules that nfmend guards, so it needs another way.
api:
  # The control plane's own address, such as https://10.0.0.10:6443.
  server: ""
  # Without `server`: kube-proxy's kubeconfig, from a ConfigMap in the release's namespace.
  # These are kubeadm's names, in kube-system.
  kubeconfig:
    configMap: kube-proxy
    key: kubeconfig.conf

# Report drift, but repair nothing.
audit: false
# With `audit`: one label, such as {pool: canary}. The nodes that have it repair all the same.
enforceOn: {}
# When a copy of the Service rules is up to carry traffic: auto (always in the iptables modes, else
# on demand), on-demand (from the damage until the repair), true (always, and safe from
# `nft flush ruleset`) or false (never).
standby: auto
# More of config.toml. A Job checks it first, and the rolling update then takes it to the nodes.
config: ""
# error, warn, info or debug. The default is info.
logLevel: ""
# More variables for the daemon, such as [{name: RUST_BACKTRACE, value: "1"}].
extraEnv: []
# Puts the binary in this directory of each node, such as /usr/local/bin, for the node's own scripts.
hostBinaryDirectory: ""

metrics:
  port: 10293
  # Listen on the node's address instead of its loopback. A PodMonitor turns this on.
  onNodeAddress: false

podMonitor:
  enabled: false
  interval: 15s
  labels: {}
prometheusRule:
  enabled: false
  # Where dashboards/runbooks.md is served. A published chart names its own.
  runbookUrl: ""
  labels: {}

# Lets the pods set the Node condition ServiceRoutingProblem. From Kubernetes 1.30 an admission policy
# confines each to that condition on its own Node. Before, each may patch any Node's status.
nodeCondition: true

# Runtimes mount /proc/sys read-only otherwise, and a changed sysctl is then only reported.
privileged: false
# SELinux keeps an ordinary container from the node's files and processes. Ignored where it is off.
seLinuxOptions:
  type: spc_t

# Drills damage the rules of real nodes. None runs unless `schedule` or `inTest` is set.
drills:
  # In cron's format, such as "0 10 * * 2".
  schedule: ""
  # Makes `helm test` run the first scenario on one node.
  inTest: false
  # Required: an image that you trust, with kubectl, sh, awk, sort and head.
  image: ""
  # Required: the labels of the nodes that may be drilled.
  nodeSelector: {}
  # How many of those a scheduled run picks, at random.
  count: 1
  scenarios: [flush-nat]
  # More flags for `nfmend drill`, such as [--rounds=3, --max-recovery=500ms].
  flags: []

stateDir: /var/lib/nfmend
priorityClassName: system-node-critical
nodeSelector:
  kubernetes.io/os: linux
tolerations:
  - operator: Exists
# For the pods that check the config, test and drill. Tolerating everything would let them land on a
# node that is down.
jobTolerations:
  - {key: node-role.kubernetes.io/control-plane, operator: Exists}
  - {key: CriticalAddonsOnly, operator: Exists}
podAnnotations: {}
podLabels: {}
affinity: {}
# How long each new pod must stay ready before the rolling update goes on.
minReadySeconds: 30
updateStrategy:
  type: RollingUpdate
  rollingUpdate:
    maxUnavailable: 10%
# No limits: throttling would slow a repair, and memory grows with the cluster.
resources:
  requests:
    cpu: 50m
    memory: 64Mi
