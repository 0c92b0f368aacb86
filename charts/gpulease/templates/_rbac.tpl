{{/* Binds a role to a component's account. Takes (list $ component roleKind roleName bindingName). */}}
{{- define "gpulease.binding" -}}
{{- $root := index . 0 -}}
{{- $kind := index . 2 -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  name: {{ index . 4 }}
  {{- if eq $kind "Role" }}
  namespace: {{ $root.Release.Namespace | quote }}
  {{- end }}
  labels: {{- include "gpulease.labels" $root | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $kind }}
  name: {{ index . 3 }}
subjects:
  - kind: ServiceAccount
    name: gpulease-{{ index . 1 }}
    namespace: {{ $root.Release.Namespace | quote }}
{{- end }}

{{/* A component's account, bound to the ClusterRole of the same name. Takes (list $ component). */}}
{{- define "gpulease.account" -}}
{{- $name := printf "gpulease-%s" (index . 1) -}}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "gpulease.metadata" . | nindent 2 }}
---
{{ include "gpulease.binding" (concat . (list "ClusterRole" $name $name)) }}
{{- end }}
