{{- $policy := .Values.networkPolicy }}
{{- $operator := include "laststep.selector" (list . "operator") | fromYaml }}
{{- $etcd := include "laststep.selector" (list . "etcd") | fromYaml }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "laststep.name" . }}-operator
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "laststep.labels" (list . "operator") | nindent 4 }}
spec:
  podSelector: {matchLabels: {{ toJson $operator }}}
  # The metrics show every namespace's jobs, so this holds without networkPolicy.enabled too.
  ingress:
    - ports: [{port: 8080}]
      from: {{ include "laststep.metricsFrom" . }}
  {{- if $policy.enabled }}
  policyTypes: [Ingress, Egress]
  # No selector matches the API server.
  egress: [{}]
  {{- else }}
  policyTypes: [Ingress]
  {{- end }}
{{- if and $policy.enabled (not .Values.store.external.endpoints) }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "laststep.etcd.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "laststep.labels" (list . "etcd") | nindent 4 }}
spec:
  podSelector: {matchLabels: {{ toJson $etcd }}}
  policyTypes: [Ingress, Egress]
  ingress:
    - ports: [{port: 2379}, {port: 2380}]
      from:
        - podSelector: {matchLabels: {{ toJson $etcd }}}
    - ports: [{port: 2379}]
      from:
        - podSelector: {matchLabels: {{ toJson $operator }}}
        - podSelector:
            matchExpressions: [{key: laststep.dev/job, operator: Exists}]
          {{- with .Values.namespaces }}
          namespaceSelector:
            matchExpressions: [{key: kubernetes.io/metadata.name, operator: In, values: {{ toJson . }}}]
          {{- else }}
          namespaceSelector: {}
          {{- end }}
        {{- range $policy.storeFrom }}
        - {{ toJson . }}
        {{- end }}
    - ports: [{port: 2381}]
      from: {{ include "laststep.metricsFrom" . }}
  egress:
    - ports: [{port: 2379}, {port: 2380}]
      to:
        - podSelector: {matchLabels: {{ toJson $etcd }}}
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
{{- end }}
