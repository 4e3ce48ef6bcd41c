{{- $name := printf "%s-operator" (include "laststep.name" .) }}
{{- $labels := include "laststep.labels" (list . "operator") }}
{{- $selector := include "laststep.selector" (list . "operator") }}
{{- $external := .Values.store.external }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- $labels | nindent 4 }}
spec:
  replicas: {{ .Values.operator.replicas }}
  selector:
    matchLabels: {{- $selector | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
      {{- $scraped := and .Values.monitoring.scrapeAnnotations (not .Values.monitoring.podMonitor.enabled) }}
      {{- $scrape := ternary (dict "prometheus.io/scrape" "true" "prometheus.io/port" "8080") (dict) $scraped }}
      {{- with mergeOverwrite $scrape .Values.operator.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ $name }}
      {{- include "laststep.pod" (list . .Values.operator) | nindent 6 }}
      {{- if not .Values.operator.affinity }}
      affinity:
        nodeAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              preference: {{- include "laststep.notSpot" . | nindent 16 }}
        {{- include "laststep.spread" (list . "operator") | nindent 8 }}
      {{- end }}
      {{- if include "laststep.etcd.generatesSecret" . }}
      {{- $store := include "laststep.etcd.name" . }}
      initContainers:
        - name: store-secret
          image: {{ include "laststep.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command:
            - python
            - -m
            - laststep_operator.store_secret
            - {{ .Release.Namespace | quote }}
            - {{ $store }}
            {{- /* As many as there can be, since the Secret outlasts an uninstall. */}}
            {{- range until 5 }}
            - {{ printf "%s-%d.%s.%s.svc" $store . $store $.Release.Namespace }}
            {{- end }}
          resources: {{- toYaml .Values.operator.resources | nindent 12 }}
          securityContext: {{- include "laststep.containerSecurity" . | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
      {{- end }}
      containers:
        - name: operator
          image: {{ include "laststep.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [python, -m, laststep_operator]
          env:
            - {name: LASTSTEP_IMAGE, value: {{ include "laststep.image" . | quote }}}
            - {name: LASTSTEP_IMAGE_PULL_POLICY, value: {{ .Values.image.pullPolicy }}}
            - name: LASTSTEP_OPERATOR_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - name: LASTSTEP_OPERATOR_POD
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - {name: LASTSTEP_NOTICES, value: {{ toJson .Values.notices | quote }}}
            {{- with .Values.cost }}
            - {name: LASTSTEP_COST, value: {{ toJson . | quote }}}
            {{- end }}
            {{- with .Values.namespaces }}
            - {name: LASTSTEP_NAMESPACES, value: {{ join "," . | quote }}}
            {{- end }}
            {{- with .Values.operator.maxRunningJobs }}
            - {name: LASTSTEP_MAX_RUNNING_JOBS, value: {{ int . | quote }}}
            {{- end }}
            {{- /* `helm upgrade --reuse-values` leaves new values unset. */}}
            - {name: LASTSTEP_ISOLATE_JOBS, value: {{ dig "isolateJobs" true .Values.networkPolicy | quote }}}
            - {name: LASTSTEP_METRICS_FROM, value: {{ include "laststep.metricsFrom" . | quote }}}
            {{- with ternary (get .Values.store.bundled.config "quota-backend-bytes") $external.quotaBytes (empty $external.endpoints) }}
            - {name: LASTSTEP_STORE_QUOTA_BYTES, value: {{ int64 . | quote }}}
            {{- end }}
            {{- if $external.endpoints }}
            - {name: LASTSTEP_STORE_ENDPOINTS, value: {{ join "," $external.endpoints | quote }}}
            {{- range $variable, $key := dict "USERNAME" "username" "PASSWORD" "password" "CA" "ca.crt" "CERT" "tls.crt" "KEY" "tls.key" }}
            - name: LASTSTEP_STORE_{{ $variable }}
              valueFrom:
                secretKeyRef:
                  name: {{ quote $external.existingSecret }}
                  key: {{ $key }}
                  optional: {{ has $variable (list "CA" "CERT" "KEY") }}
            {{- end }}
            {{- else }}
            - {name: LASTSTEP_STORE_ENDPOINTS, value: {{ include "laststep.etcd.endpoints" . | quote }}}
            - {name: LASTSTEP_STORE_MANAGE_AUTH, value: "true"}
            - {name: LASTSTEP_STORE_USERNAME, value: root}
            {{- range $variable, $key := dict "PASSWORD" "password" "CA" "ca.crt" }}
            - name: LASTSTEP_STORE_{{ $variable }}
              valueFrom: {secretKeyRef: {name: {{ include "laststep.etcd.secret" $ | quote }}, key: {{ $key }}}}
            {{- end }}
            {{- end }}
          ports:
            - {name: metrics, containerPort: 8080}
          startupProbe:
            httpGet: {port: metrics, path: /healthz}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 120
          livenessProbe:
            httpGet: {port: metrics, path: /healthz}
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {port: metrics, path: /healthz}
            timeoutSeconds: 10
          resources: {{- toYaml .Values.operator.resources | nindent 12 }}
          securityContext: {{- include "laststep.containerSecurity" . | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- $labels | nindent 4 }}
spec:
  selector: {{- $selector | nindent 4 }}
  ports:
    - {name: metrics, port: 8080, targetPort: metrics}
{{- if gt (int .Values.operator.replicas) 1 }}
---
# A drain is when the operator is needed most.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- $labels | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- $selector | nindent 6 }}
{{- end }}
