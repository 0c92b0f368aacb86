{{- with .Values.autoscaling }}
{{- if .autoscaler }}
{{- if not .nodeShapes }}
{{- fail "autoscaling.autoscaler is set, so list the nodes that it can add in autoscaling.nodeShapes" }}
{{- end }}
{{- $names := list }}
{{- range .nodeShapes }}
{{- if has .name $names }}
{{- fail (printf "autoscaling.nodeShapes has two shapes named %s; rename one" .name) }}
{{- end }}
{{- if and (not (kindIs "string" .memory)) (lt (int .memory) 512) }}
{{- fail (printf "the node shape %s: memory %v has no unit, so it would mean MiB; did you mean %vGi?" .name .memory .memory) }}
{{- end }}
{{- $names = append $names .name }}
{{- end }}
# It owns the placeholder pods, so they go with it.
apiVersion: v1
kind: ConfigMap
metadata: {{- include "gpulease.metadata" (list $ "autoscaling") | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "gpulease.metadata" (list $ "autoscaling") | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [create]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [gpulease-autoscaling], verbs: [get]}
---
{{ include "gpulease.binding" (list $ "operator" "Role" "gpulease-autoscaling" "gpulease-autoscaling") }}
{{- end }}
{{- end }}
