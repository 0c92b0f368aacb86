{{- define "gpulease.testMetadata" -}}
{{ include "gpulease.metadata" (list . "test") }}
annotations:
  helm.sh/hook: test
  helm.sh/hook-weight: "-1"
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{- end -}}

apiVersion: v1
kind: ServiceAccount
metadata: {{- include "gpulease.testMetadata" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "gpulease.testMetadata" . | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get, create, delete]}
  - {apiGroups: [gpulease.io], resources: [gpuleases], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "gpulease.testMetadata" . | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: gpulease-test}
subjects:
  - {kind: ServiceAccount, name: gpulease-test, namespace: {{ .Release.Namespace | quote }}}
---
apiVersion: v1
kind: Pod
metadata:
  {{- include "gpulease.metadata" (list . "test") | nindent 2 }}
  annotations:
    helm.sh/hook: test
    # The pod stays, so that its log can be read.
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  {{- include "gpulease.podSpec" (list . "test" (pick .Values.operator "tolerations")) | nindent 2 }}
  restartPolicy: Never
  securityContext: {{- include "gpulease.podSecurityContext" . | nindent 4 }}
  containers:
    - name: test
      {{- include "gpulease.image" . | nindent 6 }}
      command: [python, -c]
      args:
        - |
          {{- .Files.Get "files/check_install.py" | trim | nindent 10 }}
      env:
        - {name: NAMESPACE, value: {{ .Release.Namespace | quote }}}
      resources: {{- toYaml .Values.operator.resources | nindent 8 }}
      securityContext: {{- toYaml .Values.securityContext | nindent 8 }}
