apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "nfmend.metadata" . | nindent 2 }}
data:
  config.toml: |
    audit = {{ .Values.audit }}
    standby = {{ toJson .Values.standby }}
    {{- .Values.config | nindent 4 }}
