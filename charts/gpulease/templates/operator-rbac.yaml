{{ include "gpulease.account" (list . "operator") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpulease-operator
  labels: {{- include "gpulease.labels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch, patch, delete]}
  - {apiGroups: [""], resources: [pods/eviction, events], verbs: [create]}
  - {apiGroups: [""], resources: [nodes, namespaces, resourcequotas], verbs: [get, list, watch]}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [get, list, watch]}
  # The planner reads where volumes can be used, when it seats a gang or chooses victims for CPU or RAM.
  - {apiGroups: [""], resources: [persistentvolumeclaims, persistentvolumes], verbs: [list, watch]}
  - {apiGroups: [storage.k8s.io], resources: [storageclasses], verbs: [list, watch]}
  - {apiGroups: [scheduling.k8s.io], resources: [priorityclasses], verbs: [get, list, watch]}
  - {apiGroups: [gpulease.io], resources: [gpuleases], verbs: [get, list, watch, create, patch, delete]}
  - {apiGroups: [gpulease.io], resources: [gpuledgers], verbs: [get, list, watch, patch, delete]}
  - {apiGroups: [gpulease.io], resources: [gpuquotas, gputeams], verbs: [get, list, watch]}
  - apiGroups: [gpulease.io]
    resources: [gpuleases/status, gpuledgers/status, gpuquotas/status, gputeams/status]
    verbs: [update]
  - {apiGroups: [gpulease.io], resources: [gpuhistories], verbs: [get, list, create, update, delete]}
  # To say on a pod that its end is not its fault, and to end a lease whose owner keeps changing it.
  - {apiGroups: [""], resources: [pods/status], verbs: [patch]}
  - {apiGroups: [gpulease.io], resources: [gpuleases/status], verbs: [patch]}
  # To tell a gang that is still gathering from one whose controller will make no more pods.
  - {apiGroups: [apps], resources: [replicasets, statefulsets], verbs: [get]}
  - {apiGroups: [batch], resources: [jobs], verbs: [get]}
  - {apiGroups: [leaderworkerset.x-k8s.io], resources: [leaderworkersets], verbs: [get]}
  {{- if .Values.gangs.otherMarkers }}
  - apiGroups: [scheduling.x-k8s.io, scheduling.volcano.sh, scheduling.run.ai, scheduling.k8s.io]
    resources: [podgroups]
    verbs: [get]
  {{- end }}
  # To keep autoscalers off the nodes that have grants, and to have them count as ready.
  - {apiGroups: [""], resources: [nodes{{ if .Values.autoscaling.standInResource }}, nodes/status{{ end }}], verbs: [patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "gpulease.metadata" (list . "operator") | nindent 2 }}
rules:
  # Its heartbeat. RBAC cannot limit create to one name.
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [gpulease-operator], verbs: [patch]}
---
{{ include "gpulease.binding" (list . "operator" "Role" "gpulease-operator" "gpulease-operator") }}
