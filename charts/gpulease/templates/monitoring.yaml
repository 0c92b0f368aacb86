{{- $monitoring := .Values.monitoring }}
{{- if $monitoring.serviceMonitor.enabled }}
---
apiVersion: v1
kind: Service
metadata: {{- include "gpulease.metadata" (list . "metrics") | nindent 2 }}
spec:
  clusterIP: None
  selector:
    app.kubernetes.io/name: gpulease
  ports:
    - {name: http, port: 9400, targetPort: http}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: {{- include "gpulease.metadata" (list . "metrics" $monitoring.serviceMonitor.labels) | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "gpulease.selector" "metrics" | nindent 6 }}
  jobLabel: app.kubernetes.io/name
  endpoints:
    - port: http
      interval: {{ $monitoring.serviceMonitor.interval }}
      # A series' namespace and node are those of its lease or card, not those of the pod that reports it.
      honorLabels: true
      relabelings:
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_component], targetLabel: component}
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
{{- end }}
{{- if $monitoring.rules.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- include "gpulease.metadata" (list . "alerts" $monitoring.rules.labels) | nindent 2 }}
spec:
  {{- .Files.Get "files/alerts.yaml" | trim | nindent 2 }}
{{- end }}
{{- if $monitoring.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "gpulease.metadata" (list . "dashboard" $monitoring.dashboard.labels) | nindent 2 }}
data:
  gpulease.json: |
    {{- .Files.Get "files/dashboard.json" | trim | nindent 4 }}
{{- end }}
