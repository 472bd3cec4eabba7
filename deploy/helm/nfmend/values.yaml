image:
  # Build deploy/Containerfile and push it to a registry of yours.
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
# When a protected copy of the Service rules is up to carry traffic: on-demand (from the damage
# until the repair), true (always, so that no connection is lost) or false (never).
standby: on-demand
# More of config.toml. A change is reloaded without a restart.
config: ""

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
  labels: {}

# Runtimes mount /proc/sys read-only otherwise, and a changed sysctl is then only reported.
privileged: false

stateDir: /var/lib/nfmend
priorityClassName: system-node-critical
nodeSelector:
  kubernetes.io/os: linux
tolerations:
  - operator: Exists
podAnnotations: {}
updateStrategy:
  type: RollingUpdate
  rollingUpdate:
    maxUnavailable: 10%
# No limits: throttling would slow a repair, and memory grows with the cluster.
resources:
  requests:
    cpu: 50m
    memory: 64Mi
