{{ include "gpulease.account" (list . "device-plugin") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpulease-device-plugin
  labels: {{- include "gpulease.labels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [pods, nodes], verbs: [get, list, watch]}
  - {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list, watch]}
  - {apiGroups: [gpulease.io], resources: [gpuleases], verbs: [list]}
  # An admission policy keeps each plugin to the ledger of its own node.
  - {apiGroups: [gpulease.io], resources: [gpuledgers], verbs: [get, list, watch, create]}
  - {apiGroups: [gpulease.io], resources: [gpuledgers/status], verbs: [update]}
