{{- define "nfmend.name" -}}
{{- ternary .Release.Name (printf "%s-nfmend" .Release.Name) (contains "nfmend" .Release.Name) | trunc 63 | trimSuffix "-" -}}
{{- end }}

{{- define "nfmend.selector" -}}
app.kubernetes.io/name: nfmend
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "nfmend.labels" -}}
{{ include "nfmend.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "nfmend.metadata" -}}
name: {{ include "nfmend.name" . }}
namespace: {{ .Release.Namespace }}
labels:
  {{- include "nfmend.labels" . | nindent 2 }}
{{- end }}

{{- define "nfmend.image" -}}
{{- $repository := required "set image.repository to where you pushed the image of deploy/Containerfile" .Values.image.repository -}}
image: {{ printf "%s:%v" $repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{/*
A pod carries its config file as an annotation, so a change reaches it only by the rolling update.
Takes the values, and whether to audit.
*/}}
{{- define "nfmend.configAnnotation" -}}
{{- $values := index . 0 -}}
config.toml: {{ printf "audit = %v\nstandby = %s\n%s" (index . 1) (toJson $values.standby) $values.config | toJson }}
{{- end }}

{{- define "nfmend.configVolume" -}}
- name: config
  downwardAPI:
    items:
      - {path: config.toml, fieldRef: {fieldPath: "metadata.annotations['config.toml']"}}
{{- end }}

{{/* The control socket is in the second while the first one's disk is full or read-only. */}}
{{- define "nfmend.socketVolumes" -}}
- name: state
  hostPath: {path: {{ .Values.stateDir | quote }}, type: DirectoryOrCreate}
- name: run
  hostPath: {path: /run/nfmend, type: DirectoryOrCreate}
{{- end }}

{{- define "nfmend.proxyKubeconfigVolume" -}}
- name: kubeconfig
  configMap:
    name: {{ .Values.api.kubeconfig.configMap | quote }}
    items:
      - {key: {{ .Values.api.kubeconfig.key | quote }}, path: kubeconfig}
{{- end }}

{{/* Leaves room for a suffix: a CronJob's name may have 52 characters. */}}
{{- define "nfmend.jobPrefix" -}}
{{- include "nfmend.name" . | trunc 40 | trimSuffix "-" -}}
{{- end }}

{{/* Not the daemon's labels, or the DaemonSet would take these pods for its own. */}}
{{- define "nfmend.jobLabels" -}}
app.kubernetes.io/name: nfmend-job
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/*
`helm uninstall` removes no hook, so a test's pod goes when the test ends. Before Helm 4.2 it
stays, because `helm test --logs` may fail without it.
*/}}
{{- define "nfmend.testHook" -}}
helm.sh/hook: test
{{- if semverCompare ">=4.2.0-0" .Capabilities.HelmVersion.Version }}
helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded,hook-failed
{{- end }}
{{- end }}

{{/* What the specs of the pods that run once have in common. */}}
{{- define "nfmend.jobPod" -}}
restartPolicy: Never
enableServiceLinks: false
nodeSelector: {{ toJson .Values.nodeSelector }}
tolerations: {{ toJson .Values.jobTolerations }}
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
{{- end }}

{{/* What their containers have in common. Takes the user's ID. */}}
{{- define "nfmend.jobContainer" -}}
resources: {requests: {cpu: 10m, memory: 32Mi}}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  runAsUser: {{ . }}
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
  seccompProfile: {type: RuntimeDefault}
{{- end }}
