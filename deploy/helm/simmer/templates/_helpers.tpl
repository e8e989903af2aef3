{{- define "simmer.name" -}}
{{- ternary .Release.Name (printf "%s-simmer" .Release.Name) (contains "simmer" .Release.Name) | trunc 63 | trimSuffix "-" -}}
{{- end -}}

{{- define "simmer.selector" -}}
app.kubernetes.io/name: simmer
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "simmer.metadata" -}}
name: {{ include "simmer.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "simmer.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{- define "simmer.settings" -}}
{{- if regexMatch `(?m)^\s*(\[\s*tls\s*\]|tls\s*[.=])` .Values.settings -}}
{{- fail "settings: the probes speak plain HTTP, so end TLS in front of the Service" -}}
{{- end -}}
listen = "{{ ternary "[::]" "0.0.0.0" .Values.ipv6 }}:{{ .Values.port }}"
data_dir = {{ .Values.dataDir | quote }}
backend = {{ required "set backend to namespace, gvisor or firecracker" .Values.backend | quote }}
storage = {{ required "set storage.url" .Values.storage.url | quote }}
{{ .Values.settings }}
{{- end -}}
