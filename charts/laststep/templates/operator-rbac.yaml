{{- $name := printf "%s-operator" (include "laststep.name" .) }}
{{- $shared := printf "%s-operator" (include "laststep.sharedName" .) }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "laststep.labels" (list . "operator") | nindent 4 }}
{{- $nodes := include "laststep.rules.nodes" . }}
{{- $jobs := include "laststep.rules.jobs" . }}
{{- include "laststep.grant" (list . $shared "" (ternary (print $nodes "\n" $jobs) $nodes (empty .Values.namespaces))) }}
{{- range .Values.namespaces }}
{{- include "laststep.grant" (list $ (print $shared "-jobs") . $jobs) }}
{{- end }}
{{- $own := print (include "laststep.rules.election" .) "\n" (include "laststep.rules.storeSecret" .) | trim }}
{{- include "laststep.grant" (list . $name .Release.Namespace $own) }}
{{- include "laststep.grant" (list . (print $shared "-node-leases") "kube-node-lease" (include "laststep.rules.heartbeats" .)) }}
