{{ include "gpulease.account" (list . "webhook") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpulease-webhook
  labels: {{- include "gpulease.labels" . | nindent 4 }}
rules:
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [gpulease]
    verbs: [get, list, watch, update, patch]
  - {apiGroups: [""], resources: [namespaces], verbs: [get, list, watch]}
  - {apiGroups: [gpulease.io], resources: [gputeams], verbs: [list, watch]}
  - {apiGroups: [""], resources: [limitranges], verbs: [list, watch]}
  # To tell gVisor and Kata, under which the cap cannot work.
  - {apiGroups: [node.k8s.io], resources: [runtimeclasses], verbs: [get, list, watch]}
  # What a new pod may name: its JobSet, its queue, its DRA claims, and the class in KAI's label.
  - {apiGroups: [jobset.x-k8s.io], resources: [jobsets], verbs: [get]}
  - {apiGroups: [kueue.x-k8s.io], resources: [localqueues, clusterqueues], verbs: [get]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims, resourceclaimtemplates], verbs: [get]}
  - {apiGroups: [scheduling.k8s.io], resources: [priorityclasses], verbs: [get]}
  # For the models of the cards.
  - {apiGroups: [gpulease.io], resources: [gpuledgers], verbs: [list]}
  # To count, for an eviction, the pods of its disruption budget that are parked and cannot wake.
  - {apiGroups: [""], resources: [pods], verbs: [get, list]}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list]}
  - {apiGroups: [gpulease.io], resources: [gpuledgers], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "gpulease.metadata" (list . "webhook") | nindent 2 }}
rules:
  # RBAC cannot limit create to one name.
  - {apiGroups: [""], resources: [secrets], verbs: [create]}
  - {apiGroups: [""], resources: [secrets], resourceNames: [gpulease-webhook-tls], verbs: [get, update]}
---
{{ include "gpulease.binding" (list . "webhook" "Role" "gpulease-webhook" "gpulease-webhook") }}
