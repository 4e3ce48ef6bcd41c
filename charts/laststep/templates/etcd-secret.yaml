{{- /*
The operator's init container creates this Secret, because `helm template` cannot read the cluster
and would render another password each time. One that the release already owns must stay in the
release, or Helm would delete it.
*/}}
{{- if include "laststep.etcd.generatesSecret" . }}
{{- $name := include "laststep.etcd.name" . }}
{{- $found := lookup "v1" "Secret" .Release.Namespace $name }}
{{- if eq (dig "metadata" "annotations" "meta.helm.sh/release-name" "" $found) .Release.Name }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "laststep.labels" (list . "etcd") | nindent 4 }}
type: kubernetes.io/tls
data: {{- toYaml $found.data | nindent 2 }}
{{- end }}
{{- end }}
