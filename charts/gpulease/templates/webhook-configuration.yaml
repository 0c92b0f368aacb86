{{- /*
An entry that fails closed must match only objects that concern gpulease: with the webhook down, ordinary pods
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
failurePolicy: {{ .failure | default "Fail" }}
timeoutSeconds: {{ empty .failure | ternary 10 3 }}
{{- end }}

{{- define "gpulease.takesSlot" -}}
c.?resources.?limits.orValue({}).exists(r, r.startsWith('gpulease.io/'))
{{- end }}

{{- define "gpulease.namesForeignResource" -}}
has(c.resources) && has(c.resources.limits) && c.resources.limits.exists(r,
  r.startsWith('nvidia.com/gpu') || r.startsWith('nvidia.com/vgpu') || r.startsWith('nvidia.com/mig-') ||
  r.startsWith('volcano.sh/vgpu-') || r.startsWith('volcano.sh/gpu-') || r.startsWith('aliyun.com/gpu-'))
{{- end }}

{{- define "gpulease.speaksOfGpus" -}}
[object.spec.?jobTemplate.orValue(object)].exists(w, [w.spec.?template.orValue({})].exists(t,
  [object, w, t].exists(o, o.?metadata.?annotations.orValue({}).exists(k,
    k.matches('(?i)^gpu[-_.]?lease|^gpu-(memory|fraction)'))) ||
  t.?metadata.?labels.orValue({}).exists(k, k.startsWith('gpulease.io/')) ||
  t.?spec.?resourceClaims.hasValue() ||
  (t.?spec.?containers.orValue([]) + t.?spec.?initContainers.orValue([])).exists(c,
    {{ include "gpulease.takesSlot" . }} ||
    {{- include "gpulease.namesForeignResource" . | nindent 4 }})))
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
          has(object.spec.resourceClaims) ||
          object.spec.?schedulerName.orValue('') in ['hami-scheduler', 'kai-scheduler', 'volcano'] ||
          has(object.metadata.annotations) &&
            ['gpu-memory', 'gpu-fraction', 'gpu-fraction-num-devices'].exists(k, k in object.metadata.annotations)
          {{- if .Values.gangs.otherMarkers }} ||
          has(object.metadata.annotations) && ['scheduling.k8s.io/group-name', 'scheduling.volcano.sh/group-name',
            'pod-group-name', 'kueue.x-k8s.io/pod-group-name'].exists(k, k in object.metadata.annotations) ||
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

  {{- $helping := dict "namespace" .Release.Namespace "failure" "Ignore" }}
  {{- $translating := dict "namespaceSelector" (dict "matchLabels" (dict "gpulease.io/translate" "true")) }}
  {{- $managed := dict "objectSelector" (dict "matchLabels" (dict "gpulease.io/managed" "true")) }}
  {{- range list (list "translate" $translating) (list "pods" $managed) }}

  # A manifest that is applied again lacks what admission changed.
  - name: {{ first . }}-again.gpulease.io
    {{- include "gpulease.webhookCall" (merge (dict "path" (print "/" (first .))) $helping) | nindent 4 }}
    {{- last . | toYaml | nindent 4 }}
    rules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [pods]
        operations: [UPDATE]
    matchConditions:
      - name: changes-the-spec-and-is-not-ours
        expression: |-
          !request.userInfo.username.startsWith('system:serviceaccount:{{ $.Release.Namespace }}:gpulease-') &&
          object.spec != oldObject.spec
  {{- end }}

  # CUDA images give themselves every card of the node.
  - name: debug.gpulease.io
    {{- include "gpulease.webhookCall" (dict "namespace" .Release.Namespace "path" "/debug") | nindent 4 }}
    {{- $managed | toYaml | nindent 4 }}
    rules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [pods/ephemeralcontainers]
        operations: [UPDATE]

  # What this lets in is refused later, pod by pod.
  - name: queued.gpulease.io
    {{- include "gpulease.webhookCall" (merge (dict "path" "/queued") $helping) | nindent 4 }}
    objectSelector:
      matchExpressions:
        - {key: kueue.x-k8s.io/queue-name, operator: Exists}
    rules:
      - apiGroups: [apps, batch, jobset.x-k8s.io, leaderworkerset.x-k8s.io, kubeflow.org, ray.io]
        apiVersions: ["*"]
        resources: ["*"]
        operations: [CREATE]
    matchConditions:
      - name: is-what-kueue-admits
        expression: object.metadata.?ownerReferences.orValue([]).all(o, o.kind == 'CronJob')

  - name: quotas.gpulease.io
    {{- include "gpulease.webhookCall" (dict "namespace" .Release.Namespace "path" "/accounts") | nindent 4 }}
    rules:
      - apiGroups: [gpulease.io]
        apiVersions: [v1alpha1]
        resources: [gpuquotas]
        operations: [CREATE, UPDATE]
  - name: teams.gpulease.io
    {{- include "gpulease.webhookCall" (dict "namespace" .Release.Namespace "path" "/accounts") | nindent 4 }}
    rules:
      - apiGroups: [gpulease.io]
        apiVersions: [v1alpha1]
        resources: [gputeams]
        operations: [CREATE, UPDATE]
    matchConditions:
      - name: has-a-duration
        expression: object.?spec.?defaults.hasValue() || object.?spec.?maxTtl.hasValue()

  # A pod that gpulease interrupts must not count as its Job's failure. With the webhook down, a Job is made as it is.
  - name: jobs.gpulease.io
    {{- include "gpulease.webhookCall" (merge (dict "path" "/jobs") $helping) | nindent 4 }}
    reinvocationPolicy: IfNeeded
    rules:
      - apiGroups: [batch]
        apiVersions: [v1]
        resources: [jobs]
        operations: [CREATE, UPDATE]
    matchConditions:
      - name: lacks-the-policy
        expression: |-
          request.operation == 'CREATE' ? !has(object.spec.podFailurePolicy) :
            has(oldObject.spec.podFailurePolicy) &&
            (!has(object.spec.podFailurePolicy) || object.spec.?podReplacementPolicy != oldObject.spec.?podReplacementPolicy)
      - name: speaks-of-gpus
        expression: |-
          {{- include "gpulease.speaksOfGpus" . | nindent 10 }}

  # A disruption budget counts a parked pod as available even while it cannot wake. The operator knows that itself.
  - name: evictions.gpulease.io
    {{- include "gpulease.webhookCall" (merge (dict "path" "/evictions") $helping) | nindent 4 }}
    rules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [pods/eviction]
        operations: [CREATE]
    matchConditions:
      - name: not-ours
        expression: request.userInfo.username != 'system:serviceaccount:{{ .Release.Namespace }}:gpulease-operator'

  # Warnings for people, who do not see those of a controller's pods. They never change or refuse anything.
  - name: workload-advice.gpulease.io
    {{- include "gpulease.webhookCall" (merge (dict "path" "/advice") $helping) | nindent 4 }}
    rules:
      - apiGroups: [apps]
        apiVersions: [v1]
        resources: [deployments, replicasets, statefulsets, daemonsets]
        operations: [CREATE, UPDATE]
      - apiGroups: [batch]
        apiVersions: [v1]
        resources: [jobs, cronjobs]
        operations: [CREATE, UPDATE]
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [replicationcontrollers]
        operations: [CREATE, UPDATE]
    matchConditions:
      - name: not-from-a-controller
        expression: |-
          !request.userInfo.username.startsWith('system:serviceaccount:kube-system:') &&
          request.userInfo.username != 'system:kube-controller-manager'
      - name: speaks-of-gpus
        expression: |-
          {{- include "gpulease.speaksOfGpus" . | nindent 10 }}
  - name: pod-advice.gpulease.io
    {{- include "gpulease.webhookCall" (merge (dict "path" "/advice") $helping) | nindent 4 }}
    rules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [pods]
        operations: [CREATE]
    matchConditions:
      - name: a-bare-pod-that-names-models-or-misspells-a-key
        expression: |-
          !has(object.metadata.ownerReferences) && has(object.metadata.annotations) &&
          object.metadata.annotations.exists(k, k.startsWith('gpulease.io/') ?
            k.endsWith('models') : k.matches('(?i)^gpu[-_.]?lease'))
