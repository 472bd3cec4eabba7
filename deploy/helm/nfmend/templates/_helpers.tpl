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
