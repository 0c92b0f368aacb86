apiVersion: v1
kind: ConfigMap
metadata:
  name: gpulease
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "gpulease.labels" . | nindent 4 }}
data:
  settings.json: |
    {{- include "gpulease.settings" . | nindent 4 }}
