{{- /* Once the plugin and the operator have gone, nothing could wake a parked pod. So if one has no room to wake, this
fails and the uninstall stops: whether to give up its state is for the admin to say. */}}
{{- if .Values.parking.enabled }}
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "gpulease.metadata" (list . "uninstall") | nindent 2 }}
  annotations:
    helm.sh/hook: pre-delete
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 0
  template:
    spec:
      {{- include "gpulease.podSpec" (list . "operator" (pick .Values.operator "tolerations")) | nindent 6 }}
      restartPolicy: Never
      securityContext: {{- include "gpulease.podSecurityContext" . | nindent 8 }}
      containers:
        - name: wake
          {{- include "gpulease.image" . | nindent 10 }}
          args: [wake, --all, --all-namespaces, --timeout=1m]
          resources: {{- toYaml .Values.operator.resources | nindent 12 }}
          securityContext: {{- toYaml .Values.securityContext | nindent 12 }}
{{- end }}
