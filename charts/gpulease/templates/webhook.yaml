{{- $this := list . "webhook" .Values.webhook -}}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "gpulease.metadata" (list . "webhook") | nindent 2 }}
spec:
  replicas: {{ int .Values.webhook.replicas }}
  {{- if .Values.webhook.hostNetwork }}
  # A new pod cannot start beside the old one that holds the node's port.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  {{- end }}
  selector:
    matchLabels: {{- include "gpulease.selector" "webhook" | nindent 6 }}
  template:
    metadata: {{- include "gpulease.podMetadata" $this | nindent 6 }}
    spec:
      {{- include "gpulease.replicaSpec" $this | nindent 6 }}
      {{- if .Values.webhook.hostNetwork }}
      hostNetwork: true
      {{- end }}
      containers:
        - name: webhook
          {{- include "gpulease.image" . | nindent 10 }}
          args:
            - webhook
            {{- include "gpulease.serviceArgs" . | nindent 12 }}
            - --health-port=9402
            - --host=0.0.0.0
            - --port={{ int .Values.webhook.port }}
            - --namespace={{ .Release.Namespace }}
            - --secret=gpulease-webhook-tls
            - --configuration=gpulease
            - --dns-name=gpulease-webhook.{{ .Release.Namespace }}.svc
          ports:
            - {name: http, containerPort: 9402}
            - {name: https, containerPort: {{ int .Values.webhook.port }}}
          {{- include "gpulease.probes" . | nindent 10 }}
          # Keep answering until the Service has stopped sending requests here.
          lifecycle:
            preStop:
              sleep: {seconds: 5}
          resources: {{- toYaml .Values.webhook.resources | nindent 12 }}
          securityContext: {{- toYaml .Values.securityContext | nindent 12 }}
          volumeMounts: {{- include "gpulease.volumeMounts" . | nindent 12 }}
      volumes: {{- include "gpulease.volumes" . | nindent 8 }}
---
apiVersion: v1
kind: Service
metadata: {{- include "gpulease.metadata" (list . "webhook") | nindent 2 }}
spec:
  selector: {{- include "gpulease.selector" "webhook" | nindent 4 }}
  ports:
    - {name: https, port: 443, targetPort: https}
