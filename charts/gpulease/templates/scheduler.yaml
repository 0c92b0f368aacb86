{{- $this := list . "scheduler" .Values.scheduler -}}
{{- $attach := .Values.scheduler.attach -}}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "gpulease.metadata" (list . "scheduler") | nindent 2 }}
spec:
  replicas: {{ int .Values.scheduler.replicas }}
  selector:
    matchLabels: {{- include "gpulease.selector" "scheduler" | nindent 6 }}
  template:
    metadata:
      {{- include "gpulease.podMetadata" $this | nindent 6 }}
        checksum/scheduler: {{ include (print .Template.BasePath "/scheduler-config.yaml") . | sha256sum | quote }}
        kubectl.kubernetes.io/default-container: extender
    spec:
      {{- include "gpulease.replicaSpec" $this | nindent 6 }}
      # Longer than the scheduler's timeout for a bind, so that the extender can finish those in flight.
      terminationGracePeriodSeconds: 45
      containers:
        {{- if not $attach.enabled }}
        - name: kube-scheduler
          image: {{ include "gpulease.schedulerImage" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [kube-scheduler]
          args:
            - --config=/etc/gpulease-scheduler/config.yaml
            # The lookup serves only client certificates on the metrics port, and needs a role in kube-system.
            - --authentication-skip-lookup
          ports:
            - {name: https, containerPort: 10259}
          livenessProbe:
            httpGet: {path: /healthz, port: https, scheme: HTTPS}
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /healthz, port: https, scheme: HTTPS}
            periodSeconds: 5
            timeoutSeconds: 5
          resources: {{- toYaml .Values.scheduler.resources | nindent 12 }}
          securityContext: {{- toYaml .Values.securityContext | nindent 12 }}
          volumeMounts:
            - {name: scheduler, mountPath: /etc/gpulease-scheduler, readOnly: true}
        {{- end }}
        - name: extender
          {{- include "gpulease.image" . | nindent 10 }}
          args:
            - extender
            {{- include "gpulease.serviceArgs" . | nindent 12 }}
            - --health-port=9401
            - --port=8888
            {{- if $attach.enabled }}
            - --host=0.0.0.0
            - --tls-cert=/etc/gpulease-tls/tls.crt
            - --tls-key=/etc/gpulease-tls/tls.key
            - --client-ca=/etc/gpulease-tls/ca.crt
            {{- else }}
            - --host=127.0.0.1
            {{- end }}
          ports:
            - {name: http, containerPort: 9401}
            {{- if $attach.enabled }}
            - {name: https, containerPort: 8888}
            {{- end }}
          {{- include "gpulease.probes" . | nindent 10 }}
          resources: {{- toYaml .Values.scheduler.extenderResources | nindent 12 }}
          securityContext: {{- toYaml .Values.securityContext | nindent 12 }}
          volumeMounts:
            {{- include "gpulease.volumeMounts" . | nindent 12 }}
            {{- if $attach.enabled }}
            - {name: tls, mountPath: /etc/gpulease-tls, readOnly: true}
            {{- end }}
      volumes:
        {{- include "gpulease.volumes" . | nindent 8 }}
        {{- if $attach.enabled }}
        - name: tls
          secret: {secretName: {{ $attach.tlsSecret | quote }}}
        {{- else }}
        - name: scheduler
          configMap: {name: gpulease-scheduler}
        {{- end }}
{{- if $attach.enabled }}
---
apiVersion: v1
kind: Service
metadata: {{- include "gpulease.metadata" (list . "extender") | nindent 2 }}
spec:
  {{- with $attach.clusterIP }}
  clusterIP: {{ . | quote }}
  {{- end }}
  # Any replica can bind, but the one that filtered a pod has assumed room for it.
  sessionAffinity: ClientIP
  selector: {{- include "gpulease.selector" "scheduler" | nindent 4 }}
  ports:
    - {name: https, port: 443, targetPort: https}
{{- end }}
