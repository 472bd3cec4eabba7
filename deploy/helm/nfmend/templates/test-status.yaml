{{- /* Asks the daemon of the node that it lands on, so it needs neither kubectl nor API rights. */ -}}
apiVersion: v1
kind: Pod
metadata:
  name: {{ include "nfmend.jobPrefix" . }}-test-status
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "nfmend.jobLabels" . | nindent 4 }}
  annotations:
    {{- include "nfmend.testHook" . | nindent 4 }}
spec:
  {{- include "nfmend.jobPod" . | nindent 2 }}
  automountServiceAccountToken: false
  affinity:
    podAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        - topologyKey: kubernetes.io/hostname
          labelSelector:
            matchLabels:
              {{- include "nfmend.selector" . | nindent 14 }}
  securityContext:
    seLinuxOptions: {{ toJson .Values.seLinuxOptions }}
  containers:
    - name: status
      {{- include "nfmend.image" . | nindent 6 }}
      args: [status, --fail-if-paused]
      {{- include "nfmend.jobContainer" 0 | nindent 6 }}
      volumeMounts:
        - {name: state, mountPath: /var/lib/nfmend, readOnly: true}
        - {name: run, mountPath: /run/nfmend, readOnly: true}
  volumes:
    {{- include "nfmend.socketVolumes" . | nindent 4 }}
