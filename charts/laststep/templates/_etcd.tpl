{{- define "laststep.etcd.name" -}}
{{ include "laststep.name" . }}-etcd
{{- end -}}

{{- define "laststep.etcd.secret" -}}
{{ .Values.store.bundled.existingSecret | default (include "laststep.etcd.name" .) }}
{{- end -}}

{{/* Empty unless the bundled store's Secret is generated. */}}
{{- define "laststep.etcd.generatesSecret" -}}
{{ if not (or .Values.store.external.endpoints .Values.store.bundled.existingSecret) }}true{{ end }}
{{- end -}}

{{/* A JSON object from each member's name to its host name. */}}
{{- define "laststep.etcd.hosts" -}}
{{- $name := include "laststep.etcd.name" . }}
{{- $hosts := dict }}
{{- range until (int .Values.store.bundled.members) }}
{{- $member := printf "%s-%d" $name . }}
{{- $_ := set $hosts $member (printf "%s.%s.%s.svc" $member $name $.Release.Namespace) }}
{{- end }}
{{- toJson $hosts }}
{{- end -}}

{{- define "laststep.etcd.endpoints" -}}
{{- $urls := list }}
{{- range include "laststep.etcd.hosts" . | fromJson }}
{{- $urls = append $urls (printf "https://%s:2379" .) }}
{{- end }}
{{- join "," $urls }}
{{- end -}}

{{/* The ConfigMap's data: the join script, and a configuration file for each member. */}}
{{- define "laststep.etcd.files" -}}
{{- $hosts := include "laststep.etcd.hosts" . | fromJson }}
{{- $peers := list }}
{{- range $member, $host := $hosts }}
{{- $peers = append $peers (printf "%s=https://%s:2380" $member $host) }}
{{- end -}}
join.py: | {{- .Files.Get "files/join.py" | nindent 2 }}
{{- range $member, $host := $hosts }}
{{- $fixed := include "laststep.etcd.fixedConfig" (dict "member" $member "host" $host "peers" $peers) | fromYaml }}
{{- range $key, $_ := $.Values.store.bundled.config }}
{{- if hasKey $fixed $key }}
{{- fail (printf "store.bundled.config.%s: the chart sets this key, and it cannot be changed" $key) }}
{{- end }}
{{- end }}
{{ $member }}.json: | {{- merge $fixed $.Values.store.bundled.config | toPrettyJson | nindent 2 }}
{{- end }}
{{- end -}}

{{- define "laststep.etcd.fixedConfig" -}}
name: {{ .member }}
data-dir: /var/lib/etcd/data
initial-cluster: {{ join "," .peers }}
# join.py decides this at each start.
initial-cluster-state: new
initial-advertise-peer-urls: https://{{ .host }}:2380
advertise-client-urls: https://{{ .host }}:2379
listen-client-urls: https://0.0.0.0:2379
listen-peer-urls: https://0.0.0.0:2380
listen-metrics-urls: http://0.0.0.0:2381
# Clients speak JSON, and with a configuration file the gateway is off by default.
enable-grpc-gateway: true
# A member that comes back must not depose a healthy leader.
pre-vote: true
# The passwords are long and random, so a slow hash would only slow down a large job's start.
bcrypt-cost: 4
logger: zap
# No trusted-ca-file: it would demand client certificates, and the gateway logs in by password.
client-transport-security:
  cert-file: /etc/etcd/tls/tls.crt
  key-file: /etc/etcd/tls/tls.key
peer-transport-security:
  cert-file: /etc/etcd/tls/tls.crt
  key-file: /etc/etcd/tls/tls.key
  trusted-ca-file: /etc/etcd/tls/ca.crt
  client-cert-auth: true
{{- end -}}
