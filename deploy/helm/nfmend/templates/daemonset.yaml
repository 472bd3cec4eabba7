{{- $audit := eq (toString .Values.audit) "true" }}
{{- $affinity := deepCopy (.Values.affinity | default dict) }}
{{- $pool := ternary (.Values.enforceOn | default dict) dict $audit }}
{{- range $key, $value := $pool }}
{{- $inPool := merge (dict $key (toString $value)) ($.Values.nodeSelector | default dict) }}
{{- include "nfmend.daemonSet" (dict "root" $ "isPool" true "audit" false "nodeSelector" $inPool "affinity" $affinity) }}
---
{{- /* The terms are alternatives, so each must leave the pool out. */}}
{{- $outside := dict "key" $key "operator" "NotIn" "values" (list (toString $value)) }}
{{- $terms := dig "nodeAffinity" "requiredDuringSchedulingIgnoredDuringExecution" "nodeSelectorTerms" (list dict) $affinity }}
{{- range $terms }}
{{- $_ := set . "matchExpressions" (append (.matchExpressions | default list) $outside) }}
{{- end }}
{{- $_ := mergeOverwrite $affinity (dict "nodeAffinity" (dict "requiredDuringSchedulingIgnoredDuringExecution" (dict "nodeSelectorTerms" $terms))) }}
{{- end }}
{{- include "nfmend.daemonSet" (dict "root" . "isPool" false "audit" $audit "nodeSelector" .Values.nodeSelector "affinity" $affinity) }}

{{- /* Takes the root, whether it is the one for `enforceOn`, and what differs between the two. */}}
{{- define "nfmend.daemonSet" }}
{{- $set := . }}
{{- with .root }}
{{- $exposed := or .Values.metrics.onNodeAddress .Values.podMonitor.enabled }}
{{- $hasAppArmorField := semverCompare ">=1.30.0-0" .Capabilities.KubeVersion.Version }}
{{- $name := include "nfmend.name" . }}
{{- $poolLabel := ternary (dict "app.kubernetes.io/component" "enforce") dict $set.isPool }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ ternary (printf "%s-enforce" $name) $name $set.isPool }}
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "nfmend.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- merge (include "nfmend.selector" . | fromYaml) $poolLabel | toYaml | nindent 6 }}
  minReadySeconds: {{ int .Values.minReadySeconds }}
  updateStrategy:
    {{- toYaml .Values.updateStrategy | nindent 4 }}
  template:
    metadata:
      labels:
        {{- merge (include "nfmend.labels" . | fromYaml) $poolLabel (.Values.podLabels | default dict) | toYaml | nindent 8 }}
      annotations:
        {{- include "nfmend.configAnnotation" (list .Values $set.audit) | nindent 8 }}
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
      serviceAccountName: {{ $name }}
      priorityClassName: {{ .Values.priorityClassName | quote }}
      nodeSelector: {{ toJson $set.nodeSelector }}
      affinity: {{ toJson $set.affinity }}
      tolerations: {{ toJson .Values.tolerations }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      securityContext:
        seLinuxOptions: {{ toJson .Values.seLinuxOptions }}
      {{- if .Values.hostBinaryDirectory }}
      initContainers:
        - name: host-binary
          {{- include "nfmend.image" . | nindent 10 }}
          # A rename spares a script that runs the old binary. A failure must not keep the daemon down.
          command:
            - sh
            - -c
            - >-
              cp /usr/bin/nfmend /host/.nfmend.new && mv -f /host/.nfmend.new /host/nfmend ||
              echo "cannot put nfmend on the host; choose another hostBinaryDirectory" >&2
          {{- include "nfmend.jobContainer" 0 | nindent 10 }}
          volumeMounts:
            - {name: host-binary, mountPath: /host}
      {{- end }}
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
            {{- with .Values.logLevel }}
            - name: NFMEND_LOG_LEVEL
              value: {{ quote . }}
            {{- end }}
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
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
            - {name: run, mountPath: /run/nfmend}
            - {name: xtables-lock, mountPath: /run/xtables.lock}
            {{- if not .Values.api.server }}
            - {name: kubeconfig, mountPath: /etc/kube-proxy, readOnly: true}
            {{- end }}
      volumes:
        {{- include "nfmend.configVolume" . | nindent 8 }}
        {{- include "nfmend.socketVolumes" . | nindent 8 }}
        - name: xtables-lock
          hostPath: {path: /run/xtables.lock, type: FileOrCreate}
        {{- if not .Values.api.server }}
        {{- include "nfmend.proxyKubeconfigVolume" . | nindent 8 }}
        {{- end }}
        {{- with .Values.hostBinaryDirectory }}
        - name: host-binary
          hostPath: {path: {{ quote . }}, type: DirectoryOrCreate}
        {{- end }}
{{- end }}
{{- end }}
