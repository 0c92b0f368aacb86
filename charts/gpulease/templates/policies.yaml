{{- /*
Rules that the API server enforces by itself, with no service running.

It converts the whole object once for a policy's matchConditions and again for each later stage. So each policy's
matchCondition already tests for the offence, and a proper write pays for one stage only.
*/}}
{{- define "gpulease.annotationsChanged" -}}
(object.metadata.?annotations.orValue({}).exists(k, k.startsWith('{{ . }}') &&
  object.metadata.annotations[?k] != oldObject.metadata.?annotations[?k]) ||
oldObject.metadata.?annotations.orValue({}).exists(k, k.startsWith('{{ . }}') &&
  !object.metadata.?annotations[?k].hasValue()))
{{- end }}

{{- define "gpulease.labelChanged" -}}
object.metadata.?labels[?'{{ . }}'] != oldObject.metadata.?labels[?'{{ . }}']
{{- end }}

{{- $account := printf "system:serviceaccount:%s:gpulease" .Release.Namespace }}
{{- $requestChanged := printf "%s ||\n%s"
  (include "gpulease.annotationsChanged" "gpulease.io/") (include "gpulease.labelChanged" "gpulease.io/managed") }}
{{- $grantForged := printf "!(request.userInfo.username in ['%s-scheduler',\n  '%s-operator']) && (\n%s ||\n%s)"
  $account $account
  (include "gpulease.annotationsChanged" "grant.gpulease.io/") (include "gpulease.labelChanged" "gpulease.io/node") -}}

apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpulease-pods
  labels:
    {{- include "gpulease.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    # Not pods/status: only kubelets and controllers may write it, and they do so all the time.
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [pods]
        operations: [UPDATE]
  matchConditions:
    - name: changes-a-request-or-a-grant
      expression: |-
        {{- $requestChanged | nindent 8 }} ||
        {{- $grantForged | nindent 8 }}
  validations:
    - expression: |-
        !({{ $requestChanged | nindent 8 | trim }})
      reason: Forbidden
      message: >-
        a pod's GPU request (the gpulease.io/ annotations and the label gpulease.io/managed) cannot change;
        create the pod again with the new request
    - expression: |-
        !({{ $grantForged | nindent 8 | trim }})
      reason: Forbidden
      message: >-
        only gpulease writes a pod's grant (the grant.gpulease.io/ annotations and the label gpulease.io/node);
        leave them as they are
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpulease-leases
  labels:
    {{- include "gpulease.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [gpulease.io]
        apiVersions: [v1alpha1]
        resources: [gpuleases]
        operations: [CREATE]
  matchConditions:
    - name: not-the-operator
      expression: request.userInfo.username != '{{ $account }}-operator'
  validations:
    - expression: "!object.?spec.?podRef.hasValue()"
      reason: Forbidden
      message: >-
        only the gpulease operator creates a pod's lease; remove spec.podRef to make a reservation,
        or leave pods' leases out of a restore
    - expression: "!object.?spec.?gang.hasValue()"
      reason: Forbidden
      message: >-
        only the gpulease operator creates a gang's lease; put gpulease.io/gang-size on the pods,
        or leave gangs' leases out of a restore
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpulease-ledgers
  labels:
    {{- include "gpulease.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [gpulease.io]
        apiVersions: [v1alpha1]
        resources: [gpuledgers, gpuledgers/status]
        operations: [CREATE, UPDATE, DELETE]
  matchConditions:
    - name: a-device-plugin
      expression: request.userInfo.username == '{{ $account }}-device-plugin'
  validations:
    - expression: |-
        request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([]).exists(node,
          node == (object != null ? object : oldObject).metadata.name)
      reason: Forbidden
      message: a device plugin may write only the ledger of the node that its pod's token names
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpulease-selectors
  labels:
    {{- include "gpulease.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    # Only a ReplicationController's selector can change.
    resourceRules:
      - apiGroups: [apps, batch]
        apiVersions: [v1]
        resources: [deployments, replicasets, statefulsets, daemonsets, jobs]
        operations: [CREATE]
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [replicationcontrollers]
        operations: [CREATE, UPDATE]
  validations:
    - expression: |-
        [object.spec.?selector.orValue({})].all(s, !('gpulease.io/serving' in s) && (request.resource.group == '' ||
          !('gpulease.io/serving' in s.?matchLabels.orValue({})) &&
          !s.?matchExpressions.orValue([]).exists(e, e.key == 'gpulease.io/serving')))
      message: >-
        spec.selector names the label gpulease.io/serving, which a parked pod loses, so each park would orphan a pod;
        remove it here, and put it in the selector of the Service
{{- range list "pods" "leases" "ledgers" "selectors" }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpulease-{{ . }}
  labels:
    {{- include "gpulease.labels" $ | nindent 4 }}
spec:
  policyName: gpulease-{{ . }}
  validationActions: [Deny]
{{- end }}
