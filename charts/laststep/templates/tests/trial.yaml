{{- define "laststep.trial.job" -}}
apiVersion: laststep.dev/v1
kind: TrainingJob
metadata:
  generateName: trial-
  namespace: {{ .Values.namespaces | default (list .Release.Namespace) | first | quote }}
spec:
  maxFailures: 0
  template:
    spec:
      {{- include "laststep.pod" (list . .Values.operator) | nindent 6 }}
      containers:
        - name: trainer
          image: {{ include "laststep.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command:
            - python
            - -c
            - |
              import laststep
              class Nothing:
                  def save(self, checkpoint): pass
                  def load(self, checkpoint): pass
              for step in laststep.join(Nothing()).steps(3): print("step", step)
          securityContext: {{- include "laststep.containerSecurity" . | nindent 12 }}
{{- end -}}

{{- $job := include "laststep.trial.job" . | fromYaml }}
{{- $name := printf "%s-trial" (include "laststep.name" .) }}
{{- /* One name for all: `helm test --logs` asks for a pod named after each hook. */}}
{{- $labels := include "laststep.labels" (list . "trial") }}
{{- $before := dict "helm.sh/hook" "test" "helm.sh/hook-weight" "-1" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" | toJson }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- $labels | nindent 4 }}
  annotations: {{ $before }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  namespace: {{ quote $job.metadata.namespace }}
  labels: {{- $labels | nindent 4 }}
  annotations: {{ $before }}
rules:
  - apiGroups: [laststep.dev]
    resources: [trainingjobs]
    verbs: [create, get, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}
  namespace: {{ quote $job.metadata.namespace }}
  labels: {{- $labels | nindent 4 }}
  annotations: {{ $before }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}}
{{- if .Values.networkPolicy.enabled }}
---
# For a namespace that denies all by default: the pod needs the API server.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- $labels | nindent 4 }}
  annotations: {{ $before }}
spec:
  podSelector:
    matchLabels: {{- include "laststep.selector" (list . "trial") | nindent 6 }}
  policyTypes: [Egress]
  egress: [{}]
{{- end }}
---
apiVersion: v1
kind: Pod
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- $labels | nindent 4 }}
  # It stays until the next test, for `helm test --logs`.
  annotations: {helm.sh/hook: test}
spec:
  restartPolicy: Never
  serviceAccountName: {{ $name }}
  activeDeadlineSeconds: 900
  {{- include "laststep.pod" (list . .Values.operator) | nindent 2 }}
  containers:
    - name: trial
      image: {{ include "laststep.image" . | quote }}
      imagePullPolicy: {{ .Values.image.pullPolicy }}
      command: [python, -c, {{ .Files.Get "files/trial.py" | toJson }}, {{ toJson $job | toJson }}]
      resources: {{- toYaml .Values.operator.resources | nindent 8 }}
      securityContext: {{- include "laststep.containerSecurity" . | nindent 8 }}
      terminationMessagePolicy: FallbackToLogsOnError
