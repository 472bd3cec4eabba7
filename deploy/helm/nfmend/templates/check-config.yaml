{{- /* The schema checks the other settings, so without `config` there is nothing to wait for. */ -}}
{{- if .Values.config }}
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ include "nfmend.jobPrefix" . }}-check-config
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "nfmend.jobLabels" . | nindent 4 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
    helm.sh/hook-output-log-policy: hook-failed
spec:
  backoffLimit: 0
  # Helm does not remove a failed hook, even on uninstall.
  ttlSecondsAfterFinished: 86400
  template:
    metadata:
      labels:
        {{- include "nfmend.jobLabels" . | nindent 8 }}
      annotations:
        # Not in the ConfigMap, which the running pods would reload.
        config.toml: {{ include "nfmend.config" . | toJson }}
    spec:
      {{- include "nfmend.jobPod" . | nindent 6 }}
      automountServiceAccountToken: false
      containers:
        - name: check-config
          {{- include "nfmend.image" . | nindent 10 }}
          args: [run, --check-config, --config, /etc/nfmend/config.toml]
          {{- include "nfmend.jobContainer" 65534 | nindent 10 }}
          volumeMounts:
            - {name: config, mountPath: /etc/nfmend, readOnly: true}
      volumes:
        - name: config
          downwardAPI:
            items:
              - {path: config.toml, fieldRef: {fieldPath: "metadata.annotations['config.toml']"}}
{{- end }}
