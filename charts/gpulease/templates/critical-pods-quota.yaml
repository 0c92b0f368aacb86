{{- if .Values.criticalPodsQuota }}
apiVersion: v1
kind: ResourceQuota
metadata: {{- include "gpulease.metadata" (list . "critical-pods") | nindent 2 }}
spec:
  hard:
    pods: 100k # a permission, not a limit
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [system-cluster-critical, system-node-critical]}
{{- end }}
