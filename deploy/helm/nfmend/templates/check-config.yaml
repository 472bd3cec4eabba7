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
    # `helm uninstall` removes no hook, so a failed one must go at once too.
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded,hook-failed
    helm.sh/hook-output-log-policy: hook-failed
spec:
  backoffLimit: 0
  # In case Helm is interrupted.
  ttlSecondsAfterFinished: 600
  template:
    metadata:
      labels:
        {{- include "nfmend.jobLabels" . | nindent 8 }}
      annotations:
        {{- include "nfmend.configAnnotation" (list .Values .Values.audit) | nindent 8 }}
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
        {{- include "nfmend.configVolume" . | nindent 8 }}
{{- end }}
