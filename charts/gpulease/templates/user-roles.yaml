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
  - {apiGroups: [gpulease.io], resources: [gpuleases, gpuquotas, gpuledgers, gputeams], verbs: [get, list, watch]}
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
