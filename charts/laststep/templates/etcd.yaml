{{- if not .Values.store.external.endpoints }}
{{- $etcd := .Values.store.bundled }}
{{- $name := include "laststep.etcd.name" . }}
{{- $labels := include "laststep.labels" (list . "etcd") }}
{{- $selector := include "laststep.selector" (list . "etcd") }}
{{- $files := include "laststep.etcd.files" . }}
{{- with lookup "v1" "ConfigMap" .Release.Namespace $name }}
{{- $installed := omit .data "join.py" | len }}
{{- if ne $installed (int $etcd.members) }}
{{- fail (printf "store.bundled.members: the store has %d members, and that is fixed until it is uninstalled" $installed) }}
{{- end }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- $labels | nindent 4 }}
data: {{- $files | nindent 2 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- $labels | nindent 4 }}
spec:
  clusterIP: None
  # Members must find each other before any is ready.
  publishNotReadyAddresses: true
  selector: {{- $selector | nindent 4 }}
  ports:
    - {name: client, port: 2379}
    - {name: peer, port: 2380}
    - {name: metrics, port: 2381}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- $labels | nindent 4 }}
spec:
  serviceName: {{ $name }}
  replicas: {{ $etcd.members }}
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- $selector | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
      annotations: {{- merge (dict "laststep.dev/config-checksum" (sha256sum $files) "kubectl.kubernetes.io/default-container" "etcd") (default dict $etcd.podAnnotations) | toYaml | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      # The container `secure` restarts etcd.
      shareProcessNamespace: true
      {{- include "laststep.pod" (list . $etcd) | nindent 6 }}
      {{- if not $etcd.affinity }}
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - {{- include "laststep.notSpot" . | nindent 16 }}
        {{- include "laststep.spread" (list . "etcd") | nindent 8 }}
      {{- end }}
      initContainers:
        - name: join
          image: {{ include "laststep.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [python, /etc/etcd/config/join.py, "/etc/etcd/config/$(MEMBER).json", /run/etcd/etcd.json]
          env:
            - name: MEMBER
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: ROOT_PASSWORD
              valueFrom: {secretKeyRef: {name: {{ include "laststep.etcd.secret" . | quote }}, key: password}}
          resources: {{- toYaml $etcd.resources | nindent 12 }}
          securityContext: {{- include "laststep.containerSecurity" . | nindent 12 }}
          volumeMounts:
            - {name: config, mountPath: /etc/etcd/config, readOnly: true}
            - {name: tls, mountPath: /etc/etcd/tls, readOnly: true}
            - {name: run, mountPath: /run/etcd}
            - {name: data, mountPath: /var/lib/etcd}
      containers:
        - name: etcd
          image: {{ include "laststep.imageOf" (list . $etcd.image) | quote }}
          imagePullPolicy: {{ $etcd.image.pullPolicy }}
          command: [etcd, --config-file, /run/etcd/etcd.json]
          ports:
            - {name: client, containerPort: 2379}
            - {name: peer, containerPort: 2380}
            - {name: metrics, containerPort: 2381}
          # A restart cures neither a lost quorum nor a full quota.
          startupProbe:
            httpGet: {port: metrics, path: "/health?serializable=true&exclude=NOSPACE"}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 120
          livenessProbe:
            httpGet: {port: metrics, path: "/health?serializable=true&exclude=NOSPACE"}
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {port: metrics, path: "/health?exclude=NOSPACE"}
            periodSeconds: 5
            timeoutSeconds: 5
          resources: {{- toYaml $etcd.resources | nindent 12 }}
          securityContext: {{- include "laststep.containerSecurity" . | nindent 12 }}
          volumeMounts:
            - {name: tls, mountPath: /etc/etcd/tls, readOnly: true}
            - {name: run, mountPath: /run/etcd, readOnly: true}
            - {name: data, mountPath: /var/lib/etcd}
        - name: secure
          image: {{ include "laststep.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [python, /etc/etcd/config/join.py, "/etc/etcd/config/$(MEMBER).json", /run/etcd/etcd.json, --secure]
          env:
            - name: MEMBER
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: ROOT_PASSWORD
              valueFrom: {secretKeyRef: {name: {{ include "laststep.etcd.secret" . | quote }}, key: password}}
          # Requests equal limits, so that the pod's QoS class can still be Guaranteed.
          resources:
            requests: {cpu: 100m, memory: 64Mi}
            limits: {cpu: 100m, memory: 64Mi}
          securityContext: {{- include "laststep.containerSecurity" . | nindent 12 }}
          volumeMounts:
            - {name: config, mountPath: /etc/etcd/config, readOnly: true}
            - {name: run, mountPath: /run/etcd}
            - {name: data, mountPath: /var/lib/etcd}
      volumes:
        - name: config
          configMap: {name: {{ $name }}}
        - name: tls
          secret:
            secretName: {{ include "laststep.etcd.secret" . | quote }}
            items:
              - {key: ca.crt, path: ca.crt}
              - {key: tls.crt, path: tls.crt}
              - {key: tls.key, path: tls.key}
        - {name: run, emptyDir: {}}
        {{- if not $etcd.persistence.enabled }}
        - {name: data, emptyDir: {}}
        {{- end }}
  {{- if $etcd.persistence.enabled }}
  # Data left by an uninstall would lock out the next install, if that has a new root password.
  persistentVolumeClaimRetentionPolicy: {whenDeleted: Delete, whenScaled: Retain}
  volumeClaimTemplates:
    - apiVersion: v1
      kind: PersistentVolumeClaim
      metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $etcd.persistence.storageClassName }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ $etcd.persistence.size }}}
  {{- end }}
{{- if gt (int $etcd.members) 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- $labels | nindent 4 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- $selector | nindent 6 }}
{{- end }}
{{- end }}
