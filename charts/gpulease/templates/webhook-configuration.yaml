{{- /*
Every entry fails closed, so each must match only objects that concern gpulease: with the webhook down, ordinary pods
still start. The webhook fills in each caBundle at run time.
*/}}
{{- define "gpulease.webhookCall" -}}
clientConfig:
  service:
    name: gpulease-webhook
    namespace: {{ .namespace | quote }}
    path: {{ .path }}
    port: 443
admissionReviewVersions: [v1]
sideEffects: None
failurePolicy: Fail
timeoutSeconds: 10
{{- end }}

{{- define "gpulease.takesSlot" -}}
c.?resources.?limits.orValue({}).exists(r, r.startsWith('gpulease.io/'))
{{- end }}

{{- define "gpulease.namesForeignResource" -}}
has(c.resources) && has(c.resources.limits) && c.resources.limits.exists(r,
  r.startsWith('nvidia.com/gpu') || r.startsWith('nvidia.com/mig-') ||
  r.startsWith('volcano.sh/vgpu-') || r.startsWith('aliyun.com/gpu-'))
{{- end -}}

apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: gpulease
  labels:
    {{- include "gpulease.labels" . | nindent 4 }}
webhooks:
  # First, so that the next entry finds no foreign resource left.
  - name: translate.gpulease.io
    {{- include "gpulease.webhookCall" (dict "namespace" .Release.Namespace "path" "/translate") | nindent 4 }}
    reinvocationPolicy: IfNeeded
    rules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [pods]
        operations: [CREATE]
    namespaceSelector:
      matchLabels:
        gpulease.io/translate: "true"
    matchConditions:
      - name: written-for-another-tool
        expression: |-
          object.spec.?containers.orValue([]).exists(c,
            {{- include "gpulease.namesForeignResource" . | nindent 12 }}) ||
          object.spec.?initContainers.orValue([]).exists(c,
            {{- include "gpulease.namesForeignResource" . | nindent 12 }}) ||
          has(object.metadata.annotations) &&
            ['gpu-memory', 'gpu-fraction', 'gpu-fraction-num-devices'].exists(k, k in object.metadata.annotations)
          {{- if (.Values.gangs).otherMarkers }} ||
          has(object.metadata.annotations) && ['scheduling.k8s.io/group-name', 'scheduling.volcano.sh/group-name',
            'pod-group-name'].exists(k, k in object.metadata.annotations) ||
          has(object.metadata.labels) && ['scheduling.x-k8s.io/pod-group', 'kueue.x-k8s.io/pod-group-name',
            'leaderworkerset.sigs.k8s.io/group-key'].exists(k, k in object.metadata.labels) ||
          has(dyn(object.spec).schedulingGroup)
          {{- end }}

  - name: pods.gpulease.io
    {{- include "gpulease.webhookCall" (dict "namespace" .Release.Namespace "path" "/pods") | nindent 4 }}
    # Containers that a later webhook injects must be kept off the GPUs too.
    reinvocationPolicy: IfNeeded
    rules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [pods]
        operations: [CREATE]
    matchConditions:
      - name: carries-a-request-a-grant-or-a-slot
        expression: |-
          has(object.metadata.annotations) && object.metadata.annotations.exists(k,
            k.startsWith('gpulease.io/') || k.startsWith('grant.gpulease.io/')) ||
          has(object.metadata.labels) && object.metadata.labels.exists(k, k.startsWith('gpulease.io/')) ||
          object.spec.?containers.orValue([]).exists(c, {{ include "gpulease.takesSlot" . }}) ||
          object.spec.?initContainers.orValue([]).exists(c, {{ include "gpulease.takesSlot" . }})
  - name: leases.gpulease.io
    {{- include "gpulease.webhookCall" (dict "namespace" .Release.Namespace "path" "/leases") | nindent 4 }}
    rules:
      - apiGroups: [gpulease.io]
        apiVersions: [v1alpha1]
        resources: [gpuleases]
        operations: [CREATE, UPDATE]
    matchConditions:
      - name: new-reservation-or-changed-spec
        expression: |-
          request.operation == 'CREATE' ? !object.?spec.?podRef.hasValue() && !object.?spec.?gang.hasValue() :
            object.?spec != oldObject.?spec
