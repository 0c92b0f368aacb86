{{- if .Values.openShift }}
apiVersion: security.openshift.io/v1
kind: SecurityContextConstraints
metadata:
  name: gpulease-device-plugin
  labels: {{- include "gpulease.labels" . | nindent 4 }}
users: [{{ printf "system:serviceaccount:%s:gpulease-device-plugin" .Release.Namespace | quote }}]
allowHostPID: true
allowHostDirVolumePlugin: true
allowPrivilegedContainer: true
allowPrivilegeEscalation: true
allowHostIPC: false
allowHostNetwork: false
allowHostPorts: false
allowedCapabilities: [SYS_PTRACE, DAC_OVERRIDE, KILL]
readOnlyRootFilesystem: false
runAsUser: {type: RunAsAny}
seLinuxContext: {type: RunAsAny}
fsGroup: {type: RunAsAny}
supplementalGroups: {type: RunAsAny}
seccompProfiles: [runtime/default]
volumes: [configMap, downwardAPI, emptyDir, hostPath, projected, secret]
{{- end }}
