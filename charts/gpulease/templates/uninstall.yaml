{{- /*
Nothing could wake a parked pod after an uninstall, or after an upgrade that turns parking off. So if one has no room to
wake, this fails and Helm stops: whether to give up its state is for the admin to say.
*/}}
{{- $live := lookup "apps/v1" "DaemonSet" .Release.Namespace "gpulease-device-plugin" }}
{{- $wasOn := dig "spec" "template" "spec" "containers" list $live | toJson | contains "SYS_PTRACE" }}
{{- if or .Values.parking.enabled $wasOn }}
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "gpulease.metadata" (list . "uninstall") | nindent 2 }}
  annotations:
    # Helm uninstalls with the hooks of the last revision, even if that is an upgrade which this Job has stopped.
    helm.sh/hook: {{ .Values.parking.enabled | ternary "pre-delete" "pre-upgrade,pre-delete" }}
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
