{{- $exposed := or .Values.metrics.onNodeAddress .Values.podMonitor.enabled -}}
{{- $hasAppArmorField := semverCompare ">=1.30.0-0" .Capabilities.KubeVersion.Version -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "nfmend.metadata" . | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "nfmend.selector" . | nindent 6 }}
  updateStrategy:
    {{- toYaml .Values.updateStrategy | nindent 4 }}
  template:
    metadata:
      labels:
        {{- include "nfmend.labels" . | nindent 8 }}
      annotations:
        {{- if not $hasAppArmorField }}
        container.apparmor.security.beta.kubernetes.io/nfmend: unconfined
        {{- end }}
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      hostNetwork: true
      # The kernel names writers by their PIDs on the host.
      hostPID: true
      # Cluster DNS is a Service too.
      dnsPolicy: Default
      enableServiceLinks: false
      serviceAccountName: {{ include "nfmend.name" . }}
      priorityClassName: {{ .Values.priorityClassName | quote }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      securityContext:
        seLinuxOptions: {{ toJson .Values.seLinuxOptions }}
      containers:
        - name: nfmend
          {{- include "nfmend.image" . | nindent 10 }}
          args: [run]
          # Variables rather than flags, so that `kubectl exec … nfmend doctor` sees them too.
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: HOST_IP
              valueFrom: {fieldRef: {fieldPath: status.hostIP}}
            - name: NFMEND_LISTEN
              value: "{{ ternary "$(HOST_IP)" "127.0.0.1" $exposed }}:{{ .Values.metrics.port }}"
            {{- if .Values.api.server }}
            - name: NFMEND_API_SERVER
              value: {{ .Values.api.server | quote }}
            {{- else }}
            - name: NFMEND_KUBECONFIG
              value: /etc/kube-proxy/kubeconfig
            {{- end }}
          ports:
            - {name: metrics, containerPort: {{ .Values.metrics.port }}}
          livenessProbe:
            httpGet: {path: /healthz, port: metrics{{ if not $exposed }}, host: 127.0.0.1{{ end }}}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: metrics{{ if not $exposed }}, host: 127.0.0.1{{ end }}}
            timeoutSeconds: 5
          resources: {{ toJson .Values.resources }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            runAsUser: 0
            readOnlyRootFilesystem: true
            {{- if .Values.privileged }}
            privileged: true
            {{- else }}
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
              add: [NET_ADMIN, NET_RAW, PERFMON, SYS_PTRACE]
            seccompProfile: {type: RuntimeDefault}
            {{- if $hasAppArmorField }}
            # The default profile hides the executables of processes outside the container.
            appArmorProfile: {type: Unconfined}
            {{- end }}
            {{- end }}
          volumeMounts:
            - {name: config, mountPath: /etc/nfmend, readOnly: true}
            - {name: state, mountPath: /var/lib/nfmend}
            - {name: xtables-lock, mountPath: /run/xtables.lock}
            {{- if not .Values.api.server }}
            - {name: kubeconfig, mountPath: /etc/kube-proxy, readOnly: true}
            {{- end }}
            # The names in these two say which pod a writer's container belongs to.
            - {name: pod-logs, mountPath: /var/log/pods, readOnly: true}
            - {name: container-logs, mountPath: /var/log/containers, readOnly: true}
      volumes:
        - name: config
          configMap: {name: {{ include "nfmend.name" . }}}
        - name: state
          hostPath: {path: {{ .Values.stateDir | quote }}, type: DirectoryOrCreate}
        - name: xtables-lock
          hostPath: {path: /run/xtables.lock, type: FileOrCreate}
        {{- if not .Values.api.server }}
        {{- include "nfmend.proxyKubeconfigVolume" . | nindent 8 }}
        {{- end }}
        - name: pod-logs
          hostPath: {path: /var/log/pods, type: DirectoryOrCreate}
        - name: container-logs
          hostPath: {path: /var/log/containers, type: DirectoryOrCreate}
