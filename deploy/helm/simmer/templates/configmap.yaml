apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "simmer.metadata" . | nindent 2 }}
data:
  simmer.toml: |
    {{- include "simmer.settings" . | trim | nindent 4 }}
