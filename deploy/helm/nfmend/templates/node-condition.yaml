{{- if .Values.nodeCondition }}
{{- $name := printf "%s-condition" (include "nfmend.name" .) }}
{{- $account := include "nfmend.name" . }}
{{- if semverCompare ">=1.30.0-0" .Capabilities.KubeVersion.Version }}
# RBAC cannot tell one Node from another, so this narrows the right below.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels:
    {{- include "nfmend.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes/status]}
  matchConditions:
    - name: is-nfmend
      expression: >-
        request.userInfo.username == "system:serviceaccount:{{ .Release.Namespace }}:{{ $account }}"
  variables:
    - {name: now, expression: dyn(object)}
    - {name: before, expression: dyn(oldObject)}
  validations:
    - message: nfmend may write only to the Node that its pod runs on
      reason: Forbidden
      expression: >-
        request.userInfo.?extra[?"authentication.kubernetes.io/node-name"].orValue([]) == [request.name]
    - message: nfmend may change only the condition ServiceRoutingProblem
      reason: Forbidden
      expression: >-
        variables.now.status.?conditions.orValue([]).filter(it, it.type != "ServiceRoutingProblem")
          == variables.before.status.?conditions.orValue([]).filter(it, it.type != "ServiceRoutingProblem")
        && [variables.now.status, variables.before.status].all(status, status.all(field,
          field == "conditions" || variables.now.status[?field] == variables.before.status[?field]))
        && ["labels", "annotations", "ownerReferences", "finalizers"].all(field,
          variables.now.metadata[?field] == variables.before.metadata[?field])
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
  labels:
    {{- include "nfmend.labels" . | nindent 4 }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
---
{{- end }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
  labels:
    {{- include "nfmend.labels" . | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [nodes/status]
    verbs: [patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}
  labels:
    {{- include "nfmend.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $account }}, namespace: {{ .Release.Namespace }}}
{{- end }}
