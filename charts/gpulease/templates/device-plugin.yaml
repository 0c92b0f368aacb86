{{- $plugin := .Values.devicePlugin -}}
{{- $byRuntime := eq .Values.delivery "env" -}}
{{- $parking := .Values.parking.enabled -}}
{{- $mig := .Values.mig.enabled -}}
{{- $stateDir := $plugin.stateDir | clean -}}
{{- if and (eq .Values.delivery "devices") (not .Values.driverDir) }}
{{- fail "delivery is devices, so set driverDir to the host's folder with the driver's lib64" }}
{{- end -}}
{{- $this := list . "device-plugin" $plugin -}}
apiVersion: apps/v1
kind: DaemonSet
metadata: {{- include "gpulease.metadata" (list . "device-plugin") | nindent 2 }}
spec:
  # Never two plugins on a node: when the old one leaves, the kubelet disconnects the new one.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 0, maxUnavailable: {{ toJson $plugin.maxUnavailable }}}
  selector:
    matchLabels: {{- include "gpulease.selector" "device-plugin" | nindent 6 }}
  template:
    metadata: {{- include "gpulease.podMetadata" $this | nindent 6 }}
    spec:
      {{- include "gpulease.podSpec" $this | nindent 6 }}
      nodeSelector: {{- merge (dict "gpulease.io/enabled" "true") ($plugin.nodeSelector | default dict) | toYaml | nindent 8 }}
      {{- with and $byRuntime .Values.runtimeClassName }}
      runtimeClassName: {{ . | quote }}
      {{- end }}
      # The driver hides processes that the caller cannot see, and a grant is freed only once its processes are gone.
      hostPID: true
      containers:
        - name: device-plugin
          {{- include "gpulease.image" . | nindent 10 }}
          args:
            - device-plugin
            {{- include "gpulease.serviceArgs" . | nindent 12 }}
            - --health-port=9404
            - --kubelet-dir=/var/lib/kubelet
            - {{ print "--state-dir=" $stateDir | quote }}
            {{- if $parking }}
            - --cgroups=/host/cgroups
            {{- end }}
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            # These make NVIDIA's runtime mount every card, NVML, and libcuda for the self-test and for parking.
            - {name: NVIDIA_VISIBLE_DEVICES, value: {{ ternary "all" "void" $byRuntime }}}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: "compute,utility"}
            {{- if $mig }}
            - {name: NVIDIA_MIG_MONITOR_DEVICES, value: all}
            {{- end }}
            {{- with $plugin.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: http, containerPort: 9404}
          {{- include "gpulease.probes" . | nindent 10 }}
          resources: {{- toYaml $plugin.resources | nindent 12 }}
          {{- /* Without NVIDIA's runtime, it opens the cards and loads the host's NVML by itself. */}}
          {{- $more := ternary dict (dict "privileged" true "allowPrivilegeEscalation" true) $byRuntime }}
          {{- /* The driver reaches a process through its descriptors in /proc, whichever user it runs as. */}}
          {{- $added := $parking | ternary (list "SYS_PTRACE" "DAC_OVERRIDE" "KILL") list }}
          {{- /* AppArmor's default profile would let it reach no process under another, such as a privileged pod's. */}}
          {{- if and $parking (not $plugin.securityContext.appArmorProfile) }}
          {{- $_ := set $more "appArmorProfile" (dict "type" "Unconfined") }}
          {{- end }}
          {{- /* NVIDIA's runtime lets only such a container read MIG instances, and Kubernetes wants both settings. */}}
          {{- if $mig }}
          {{- $added = append $added "SYS_ADMIN" }}
          {{- $_ := set $more "allowPrivilegeEscalation" true }}
          {{- end }}
          {{- if $added }}
          {{- $added = concat (($plugin.securityContext.capabilities).add | default list) $added }}
          {{- $more = merge $more (dict "capabilities" (dict "add" (uniq $added))) }}
          {{- end }}
          securityContext: {{- merge $more $plugin.securityContext | toYaml | nindent 12 }}
          volumeMounts:
            {{- include "gpulease.volumeMounts" . | nindent 12 }}
            - {name: device-plugins, mountPath: /var/lib/kubelet/device-plugins}
            - {name: pod-resources, mountPath: /var/lib/kubelet/pod-resources, readOnly: true}
            # At the host's own path, since the kubelet is told paths in it.
            - {name: state, mountPath: {{ $stateDir | quote }}}
            {{- if $parking }}
            - {name: cgroups, mountPath: /host/cgroups, readOnly: true}
            {{- end }}
            {{- with $plugin.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        {{- include "gpulease.volumes" . | nindent 8 }}
        {{- range list "device-plugins" "pod-resources" }}
        - name: {{ . }}
          hostPath: {path: {{ printf "%s/%s" $plugin.kubeletDir . | clean | quote }}, type: Directory}
        {{- end }}
        - name: state
          hostPath: {path: {{ $stateDir | quote }}, type: DirectoryOrCreate}
        {{- if $parking }}
        - name: cgroups
          hostPath: {path: /sys/fs/cgroup, type: Directory}
        {{- end }}
        {{- with $plugin.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
