{{/* The prefix of every name. Short enough to leave room for a StatefulSet's revision label. */}}
{{- define "laststep.name" -}}
{{- $name := ternary .Release.Name (printf "%s-laststep" .Release.Name) (contains "laststep" .Release.Name) -}}
{{- $name = $name | replace "." "-" | trunc 40 | trimAll "-" -}}
{{- /* A Service's name must start with a letter. */ -}}
{{- ternary $name (printf "ls-%s" $name) (regexMatch "^[a-z]" $name) -}}
{{- end -}}

{{/* The prefix of names outside the release's namespace, which several releases may share. */}}
{{- define "laststep.sharedName" -}}
{{ include "laststep.name" . }}{{ if .Values.namespaces }}-{{ .Release.Namespace }}{{ end }}
{{- end -}}

{{/* These take (list $ COMPONENT). */}}
{{- define "laststep.selector" -}}
app.kubernetes.io/name: laststep
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end -}}

{{- define "laststep.labels" -}}
{{ include "laststep.selector" . }}
app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- with (first .).Values.commonLabels }}
{{ toYaml . }}
{{- end }}
{{- end -}}

{{/* Takes (list $ VALUES_OF_THE_IMAGE). */}}
{{- define "laststep.imageOf" -}}
{{- $image := last . }}
{{- $repository := $image.repository }}
{{- with (first .).Values.global.imageRegistry }}
{{- /* As Docker reads it: a first part with a dot or a port, or localhost, is a host. */}}
{{- $path := regexReplaceAll "^([^/]*[.:][^/]*|localhost)/" $repository "" }}
{{- $repository = printf "%s/%s" (trimSuffix "/" .) $path }}
{{- end }}
{{- $repository }}:{{ $image.tag | default (first .).Chart.AppVersion }}{{ with $image.digest }}@{{ . }}{{ end }}
{{- end -}}

{{- define "laststep.image" -}}
{{ include "laststep.imageOf" (list . .Values.image) }}
{{- end -}}

{{/* What the restricted Pod Security level asks of a container, and a read-only root. */}}
{{- define "laststep.containerSecurity" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL]}
{{- end -}}

{{/* The fields that every pod has. Takes (list $ VALUES_OF_THE_COMPONENT). */}}
{{- define "laststep.pod" -}}
# A Service's variables could be mistaken for LASTSTEP_* or ETCD_* settings.
enableServiceLinks: false
securityContext: {{- toYaml (first .).Values.podSecurityContext | nindent 2 }}
{{- with (first .).Values.imagePullSecrets }}
imagePullSecrets: {{- toYaml . | nindent 2 }}
{{- end }}
{{- range $field, $value := pick (last .) "priorityClassName" "nodeSelector" "tolerations" "affinity" }}
{{- if $value }}
{{ $field }}: {{- toYaml $value | nindent 2 }}
{{- end }}
{{- end }}
{{- end -}}

{{/* A JSON list of the NetworkPolicy peers that may read metrics. */}}
{{- define "laststep.metricsFrom" -}}
{{- /* By namespace, because a tenant can give a pod any label. */}}
{{- $usual := list .Release.Namespace "monitoring" "prometheus" "observability" "kube-prometheus-stack" "kube-system" "gmp-system" "gke-gmp-system" "cattle-monitoring-system" "openshift-monitoring" "openshift-user-workload-monitoring" | uniq }}
{{- $names := dict "key" "kubernetes.io/metadata.name" "operator" "In" "values" $usual }}
{{- .Values.networkPolicy.metricsFrom | default (list (dict "namespaceSelector" (dict "matchExpressions" (list $names)))) | toJson }}
{{- end -}}

{{/* NotIn also matches a node without the label, so this holds on any cloud and on none. */}}
{{- define "laststep.notSpot" -}}
matchExpressions:
  - {key: eks.amazonaws.com/capacityType, operator: NotIn, values: [SPOT]}
  - {key: karpenter.sh/capacity-type, operator: NotIn, values: [spot]}
  - {key: cloud.google.com/gke-spot, operator: NotIn, values: ["true"]}
  - {key: cloud.google.com/gke-preemptible, operator: NotIn, values: ["true"]}
  - {key: kubernetes.azure.com/scalesetpriority, operator: NotIn, values: [spot]}
{{- end -}}

{{/* Only a preference, so that a cluster of one node works. Takes (list $ COMPONENT). */}}
{{- define "laststep.spread" -}}
podAntiAffinity:
  preferredDuringSchedulingIgnoredDuringExecution:
    {{- range $key, $weight := dict "kubernetes.io/hostname" 100 "topology.kubernetes.io/zone" 50 }}
    - weight: {{ $weight }}
      podAffinityTerm:
        topologyKey: {{ $key }}
        labelSelector:
          matchLabels: {{- include "laststep.selector" $ | nindent 12 }}
    {{- end }}
{{- end -}}
