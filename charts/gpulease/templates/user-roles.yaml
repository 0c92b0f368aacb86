apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpulease-view
  labels:
    {{- include "gpulease.labels" . | nindent 4 }}
    {{- if .Values.rbac.aggregate }}
    rbac.authorization.k8s.io/aggregate-to-view: "true"
    {{- end }}
rules:
  # Ledgers and teams are cluster-wide, so only a ClusterRoleBinding gives access to them.
  - apiGroups: [gpulease.io]
    resources: [gpuleases, gpuquotas, gpuhistories, gpuledgers, gputeams]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpulease-edit
  labels:
    {{- include "gpulease.labels" . | nindent 4 }}
    {{- if .Values.rbac.aggregate }}
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
    rbac.authorization.k8s.io/aggregate-to-admin: "true"
    {{- end }}
rules:
  - {apiGroups: [gpulease.io], resources: [gpuleases], verbs: [create, update, patch, delete, deletecollection]}
{{- if .Values.rbac.aggregate }}
---
# Any user may see the operator's heartbeat, so that the page can say when no operator runs.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpulease-heartbeat
  labels: {{- include "gpulease.labels" . | nindent 4 }}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [gpulease-operator], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpulease-heartbeat
  labels: {{- include "gpulease.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpulease-heartbeat}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:authenticated"}
{{- end }}
