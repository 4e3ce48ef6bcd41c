{{- if .Values.nodeAgent.enabled }}
{{- $name := printf "%s-node-agent" (include "laststep.name" .) }}
{{- $shared := printf "%s-node-agent" (include "laststep.sharedName" .) }}
{{- $labels := include "laststep.labels" (list . "node-agent") }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- $labels | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "laststep.selector" (list . "node-agent") | nindent 6 }}
  updateStrategy:
    rollingUpdate: {maxUnavailable: 10%}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
      {{- with .Values.nodeAgent.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ $name }}
      # Clouds hide their metadata service, or its notices, from the pod network.
      hostNetwork: true
      dnsPolicy: Default
      tolerations:
        - operator: Exists
      {{- include "laststep.pod" (list . .Values.nodeAgent) | nindent 6 }}
      containers:
        - name: agent
          image: {{ include "laststep.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [python, -m, laststep_operator.node_agent, --cloud, {{ .Values.nodeAgent.cloud }}]
          env:
            - name: LASTSTEP_NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
          resources: {{- toYaml .Values.nodeAgent.resources | nindent 12 }}
          securityContext: {{- include "laststep.containerSecurity" . | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- $labels | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $shared }}
  labels: {{- $labels | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $shared }}
  labels: {{- $labels | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $shared }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}}
{{- if semverCompare ">=1.30.0-0" .Capabilities.KubeVersion.Version }}
---
# RBAC cannot say "only its own node" or "only this annotation".
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $shared }}
  labels: {{- $labels | nindent 4 }}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes]}
  matchConditions:
    - name: node-agent
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:{{ $name }}'
  variables:
    - {name: before, expression: "oldObject.metadata.?annotations.orValue({})"}
    - {name: after, expression: "object.metadata.?annotations.orValue({})"}
  validations:
    - message: the node agent may change only the node that it runs on
      expression: >-
        object.metadata.name in request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([])
    - message: the node agent may change only the annotation laststep.dev/notice
      expression: >-
        object.?spec == oldObject.?spec
        && object.metadata.?labels == oldObject.metadata.?labels
        && object.metadata.?finalizers == oldObject.metadata.?finalizers
        && dyn(object.metadata).?ownerReferences == dyn(oldObject.metadata).?ownerReferences
        && [variables.before, variables.after].all(annotations, annotations.all(key,
        key == 'laststep.dev/notice' || variables.before[?key] == variables.after[?key]))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $shared }}
  labels: {{- $labels | nindent 4 }}
spec:
  policyName: {{ $shared }}
  validationActions: [Deny]
{{- end }}
{{- end }}
