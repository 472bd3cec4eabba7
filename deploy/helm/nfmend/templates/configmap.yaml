apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "nfmend.metadata" . | nindent 2 }}
data:
  config.toml: |
    {{- include "nfmend.config" . | nindent 4 }}
