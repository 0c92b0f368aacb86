{{/* Object names are fixed, not derived from the release: a cluster can hold only one install. */}}

{{- define "gpulease.labels" -}}
app.kubernetes.io/name: gpulease
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* Takes a component's name. */}}
{{- define "gpulease.selector" -}}
app.kubernetes.io/name: gpulease
app.kubernetes.io/component: {{ . }}
{{- end }}

{{/* The metadata of a component's namespaced object. Takes (list $ component), or (list $ component moreLabels). */}}
{{- define "gpulease.metadata" -}}
{{- $root := index . 0 -}}
name: gpulease-{{ index . 1 }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  {{- include "gpulease.labels" $root | nindent 2 }}
  app.kubernetes.io/component: {{ index . 1 }}
  {{- with slice . 2 | first }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}

{{- define "gpulease.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{- define "gpulease.schedulerName" -}}
{{ .Values.scheduler.name | default (ternary "default-scheduler" "gpulease-scheduler" .Values.scheduler.attach.enabled) }}
{{- end }}

{{/* No image exists for a version such as v1.31.2-gke.100, nor for the patches from 100 on that AKS gives its LTS. */}}
{{- define "gpulease.schedulerImage" -}}
{{- $cluster := semver .Capabilities.KubeVersion.Version -}}
{{- $patch := ternary 0 $cluster.Patch (ge (int $cluster.Patch) 100) -}}
{{- $tag := .Values.scheduler.image.tag | default (printf "v%d.%d.%d" $cluster.Major $cluster.Minor $patch) -}}
{{ .Values.scheduler.image.repository }}:{{ $tag }}
{{- end }}
