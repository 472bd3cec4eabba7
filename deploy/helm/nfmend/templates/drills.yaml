{{- /* `helm upgrade --reuse-values` from an older chart has none of the defaults. */ -}}
{{- $drills := merge (deepCopy (.Values.drills | default dict)) (dict "count" 1 "scenarios" (list "flush-nat") "flags" list) }}
{{- if or $drills.schedule $drills.inTest }}
{{- $name := printf "%s-drills" (include "nfmend.jobPrefix" .) }}
{{- $labels := include "nfmend.jobLabels" . }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- $labels | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- $labels | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list]
  - apiGroups: [""]
    resources: [pods/exec]
    # kubectl opens a WebSocket with GET, and the older protocol with POST.
    verbs: [get, create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- $labels | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace }}}
---
# To find the nodes that have drills.nodeSelector's labels.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace }}}
{{- if semverCompare ">=1.30.0-0" .Capabilities.KubeVersion.Version }}
---
# A Role cannot pick pods by label, so this narrows its right to exec.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CONNECT], resources: [pods/exec]}
  matchConditions:
    - name: is-the-drills-account
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:{{ $name }}'
  validations:
    - expression: >-
        request.name.startsWith('{{ printf "%s-" (include "nfmend.name" .) | trunc 58 }}') &&
        object.container == 'nfmend' &&
        object.command[0] == 'nfmend' && object.command[1] in ['status', 'drill']
      message: this account may only run `nfmend status` and `nfmend drill` in nfmend's pods
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
{{- end }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- $labels | nindent 4 }}
data:
  drill.sh: |
    {{- .Files.Get "files/drill.sh" | trim | nindent 4 }}
  {{- with .Values.api.server }}
  kubeconfig: |
    apiVersion: v1
    kind: Config
    current-context: default
    contexts:
      - {name: default, context: {cluster: default, user: default}}
    clusters:
      - name: default
        cluster:
          server: {{ quote . }}
          certificate-authority: /var/run/secrets/kubernetes.io/serviceaccount/ca.crt
    users:
      - {name: default, user: {tokenFile: /var/run/secrets/kubernetes.io/serviceaccount/token}}
  {{- end }}
{{- if $drills.schedule }}
---
apiVersion: batch/v1
kind: CronJob
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- $labels | nindent 4 }}
spec:
  schedule: {{ quote $drills.schedule }}
  concurrencyPolicy: Forbid
  # A run that was missed must not happen at an hour that nobody chose.
  startingDeadlineSeconds: 600
  jobTemplate:
    spec:
      # A retry would go on to damage more nodes.
      backoffLimit: 0
      activeDeadlineSeconds: 3600
      template:
        metadata:
          labels: {{- $labels | nindent 12 }}
        spec:
          {{- include "nfmend.drillPod" (list . $name $drills) | nindent 10 }}
{{- end }}
{{- if $drills.inTest }}
---
apiVersion: v1
kind: Pod
metadata:
  name: {{ include "nfmend.jobPrefix" . }}-test-drill
  namespace: {{ .Release.Namespace }}
  labels: {{- $labels | nindent 4 }}
  annotations:
    {{- include "nfmend.testHook" . | nindent 4 }}
    # After the test of the status.
    helm.sh/hook-weight: "1"
spec:
  {{- $once := merge (dict "count" 1 "scenarios" (list (first $drills.scenarios))) $drills }}
  {{- include "nfmend.drillPod" (list . $name $once) | nindent 2 }}
{{- end }}
{{- end }}

{{- /* The spec of a pod that runs files/drill.sh. Takes the root, the objects' name and `drills`. */}}
{{- define "nfmend.drillPod" -}}
{{- $root := index . 0 }}
{{- $name := index . 1 }}
{{- $drills := index . 2 }}
{{- $nodes := list }}
{{- range $key, $value := $drills.nodeSelector }}
{{- $nodes = append $nodes (printf "%s=%v" $key $value) }}
{{- end }}
{{- include "nfmend.jobPod" $root }}
serviceAccountName: {{ $name }}
# This pod may be on the node that it drills, so it avoids Services as the daemon does.
hostNetwork: true
dnsPolicy: Default
containers:
  - name: drill
    image: {{ required "set drills.image to an image that has kubectl and sh" $drills.image | quote }}
    command: [sh, /drills/drill.sh]
    args: {{ toJson $drills.flags }}
    env:
      - {name: KUBECONFIG, value: {{ if $root.Values.api.server }}/drills{{ else }}/etc/kube-proxy{{ end }}/kubeconfig}
      - {name: NAMESPACE, value: {{ quote $root.Release.Namespace }}}
      - {name: POD_SELECTOR, value: "app.kubernetes.io/name=nfmend,app.kubernetes.io/instance={{ $root.Release.Name }}"}
      - {name: NODE_SELECTOR, value: {{ join "," $nodes | required "set drills.nodeSelector to the labels of the nodes that may be drilled" | quote }}}
      - {name: COUNT, value: {{ int $drills.count | quote }}}
      - {name: SCENARIOS, value: {{ join " " $drills.scenarios | quote }}}
    {{- include "nfmend.jobContainer" 65534 | nindent 4 }}
    volumeMounts:
      - {name: drills, mountPath: /drills, readOnly: true}
      {{- if not $root.Values.api.server }}
      - {name: kubeconfig, mountPath: /etc/kube-proxy, readOnly: true}
      {{- end }}
volumes:
  - name: drills
    configMap: {name: {{ $name }}}
  {{- if not $root.Values.api.server }}
  {{- include "nfmend.proxyKubeconfigVolume" $root | nindent 2 }}
  {{- end }}
{{- end }}
