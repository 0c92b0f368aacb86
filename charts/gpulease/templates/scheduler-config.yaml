{{- $attach := .Values.scheduler.attach -}}
{{- $service := printf "gpulease-extender.%s.svc" .Release.Namespace -}}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "gpulease.metadata" (list . "scheduler") | nindent 2 }}
data:
  config.yaml: |
    apiVersion: kubescheduler.config.k8s.io/v1
    kind: KubeSchedulerConfiguration
    clientConnection:
      qps: {{ int .Values.api.qps }}
      burst: {{ int .Values.api.burst }}
    {{- if not $attach.enabled }}
    leaderElection:
      leaderElect: true
      resourceName: gpulease-scheduler
      resourceNamespace: {{ .Release.Namespace | quote }}
    # A leader exits when the API server is down, and its successor must not bring caches from before an etcd restore.
    delayCacheUntilActive: true
    {{- end }}
    # Sampling comes before the extender, and could leave out the only node with room.
    percentageOfNodesToScore: 100
    podMaxBackoffSeconds: 3
    profiles:
      - schedulerName: {{ include "gpulease.schedulerName" . | quote }}
    extenders:
      {{- if $attach.enabled }}
      - urlPrefix: https://{{ $attach.clusterIP | default $service }}:443
        enableHTTPS: true
        tlsConfig:
          serverName: {{ $service }}
          caFile: /etc/kubernetes/gpulease/ca.crt
          certFile: /etc/kubernetes/gpulease/client.crt
          keyFile: /etc/kubernetes/gpulease/client.key
      {{- else }}
      - urlPrefix: http://127.0.0.1:8888
      {{- end }}
        filterVerb: filter
        prioritizeVerb: prioritize
        bindVerb: bind
        preemptVerb: preempt
        weight: 1
        httpTimeout: 30s
        nodeCacheCapable: true
        # If this were true, a failed bind would fall through to the default binder, past the ledger.
        ignorable: false
        managedResources:
          - name: gpulease.io/slot
            ignoredByScheduler: false
          - name: gpulease.io/capped-slot
            ignoredByScheduler: false
          # A request that is spelt as limits. No node has these.
          - name: gpulease.io/memory
            ignoredByScheduler: true
          - name: gpulease.io/gpus
            ignoredByScheduler: true
