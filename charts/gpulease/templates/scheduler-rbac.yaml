{{ include "gpulease.account" (list . "scheduler") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpulease-scheduler
  labels: {{- include "gpulease.labels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch, patch]}
  - {apiGroups: [""], resources: [pods/binding], verbs: [create]}
  - {apiGroups: [""], resources: [nodes, namespaces], verbs: [get, list, watch]}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [get, list, watch]}
  # The planner reads where volumes can be used, when it seats a gang or chooses victims for CPU or RAM.
  - {apiGroups: [""], resources: [persistentvolumeclaims, persistentvolumes], verbs: [list, watch]}
  - {apiGroups: [storage.k8s.io], resources: [storageclasses], verbs: [list, watch]}
  - {apiGroups: [gpulease.io], resources: [gpuledgers, gpuquotas, gputeams], verbs: [get, list, watch]}
  - {apiGroups: [gpulease.io], resources: [gpuledgers/status, gpuquotas/status, gputeams/status], verbs: [update]}
  - {apiGroups: [gpulease.io], resources: [gpuleases], verbs: [get]}
{{- if not .Values.scheduler.attach.enabled }}
{{- /* What kube-scheduler needs changes with each release, and the built-in roles follow it. */}}
---
{{ include "gpulease.binding" (list . "scheduler" "ClusterRole" "system:kube-scheduler" "gpulease-kube-scheduler") }}
---
{{ include "gpulease.binding" (list . "scheduler" "ClusterRole" "system:volume-scheduler" "gpulease-volume-scheduler") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "gpulease.metadata" (list . "scheduler") | nindent 2 }}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [gpulease-scheduler], verbs: [get, update]}
---
{{ include "gpulease.binding" (list . "scheduler" "Role" "gpulease-scheduler" "gpulease-scheduler") }}
{{- end }}
