{{/* What the pods of all components share. */}}

{{/*
Takes (list $ component values). The services read their settings once, so a change must replace the pods.
Prices are the exception: the operator reads those again at each scrape.
*/}}
{{- define "gpulease.podMetadata" -}}
{{- $root := index . 0 -}}
{{- $component := index . 1 -}}
labels:
  {{- include "gpulease.labels" $root | nindent 2 }}
  app.kubernetes.io/component: {{ $component }}
annotations:
  checksum/settings: {{ omit (include "gpulease.settings" $root | fromJson) "prices" "currency" | toJson | sha256sum | quote }}
  {{- with (index . 2).podAnnotations }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}

{{/* Takes (list $ component values). */}}
{{- define "gpulease.podSpec" -}}
{{- $root := index . 0 -}}
{{- $values := index . 2 -}}
serviceAccountName: gpulease-{{ index . 1 }}
enableServiceLinks: false
{{- with $root.Values.image.pullSecrets }}
imagePullSecrets: {{- toYaml . | nindent 2 }}
{{- end }}
{{- with $values.priorityClassName }}
priorityClassName: {{ . | quote }}
{{- end }}
{{- with $values.tolerations }}
tolerations: {{- toYaml . | nindent 2 }}
{{- end }}
{{- with $values.affinity }}
affinity: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{- define "gpulease.podSecurityContext" -}}
{{- if .Values.openShift }}
{{- omit .Values.podSecurityContext "runAsUser" "runAsGroup" | toYaml }}
{{- else }}
{{- toYaml .Values.podSecurityContext }}
{{- end }}
{{- end }}

{{/* podSpec, and what the Deployments add. Takes (list $ component values). */}}
{{- define "gpulease.replicaSpec" -}}
{{ include "gpulease.podSpec" . }}
securityContext: {{- include "gpulease.podSecurityContext" (index . 0) | nindent 2 }}
nodeSelector: {{- merge (dict "kubernetes.io/os" "linux") ((index . 2).nodeSelector | default dict) | toYaml | nindent 2 }}
topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {{- include "gpulease.selector" (index . 1) | nindent 8 }}
{{- end }}

{{- define "gpulease.serviceArgs" -}}
- --config=/etc/gpulease/settings.json
- --log-level={{ .Values.logLevel }}
- --health-host=0.0.0.0
{{- end }}

{{/* The startup probe allows five minutes, because Python's imports are slow on a busy node. */}}
{{- define "gpulease.probes" -}}
startupProbe:
  httpGet: {path: /healthz, port: http}
  periodSeconds: 2
  timeoutSeconds: 5
  failureThreshold: 150
livenessProbe:
  httpGet: {path: /healthz, port: http}
  periodSeconds: 20
  timeoutSeconds: 10
  failureThreshold: 6
readinessProbe:
  httpGet: {path: /readyz, port: http}
  periodSeconds: 5
  timeoutSeconds: 5
{{- end }}

{{/* The Kubernetes client and kopf write temporary files, and the root file system is read-only. */}}
{{- define "gpulease.volumes" -}}
- name: settings
  configMap: {name: gpulease}
- name: tmp
  emptyDir: {medium: Memory, sizeLimit: 16Mi}
{{- end }}

{{- define "gpulease.volumeMounts" -}}
- {name: settings, mountPath: /etc/gpulease, readOnly: true}
- {name: tmp, mountPath: /tmp}
{{- end }}
