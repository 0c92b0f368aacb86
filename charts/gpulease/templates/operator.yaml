{{- $this := list . "operator" .Values.operator -}}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "gpulease.metadata" (list . "operator") | nindent 2 }}
spec:
  replicas: {{ int .Values.operator.replicas }}
  selector:
    matchLabels: {{- include "gpulease.selector" "operator" | nindent 6 }}
  template:
    metadata: {{- include "gpulease.podMetadata" $this | nindent 6 }}
    spec:
      {{- include "gpulease.replicaSpec" $this | nindent 6 }}
      containers:
        - name: operator
          {{- include "gpulease.image" . | nindent 10 }}
          args:
            - operator
            {{- include "gpulease.serviceArgs" . | nindent 12 }}
            - --health-port=9403
          ports:
            - {name: http, containerPort: 9403}
          {{- include "gpulease.probes" . | nindent 10 }}
          resources: {{- toYaml .Values.operator.resources | nindent 12 }}
          securityContext: {{- toYaml .Values.securityContext | nindent 12 }}
          volumeMounts: {{- include "gpulease.volumeMounts" . | nindent 12 }}
      volumes: {{- include "gpulease.volumes" . | nindent 8 }}
