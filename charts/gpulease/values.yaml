# Durations are written as 90s, 5m, 2h or 1d. values.schema.json refuses unknown keys.

image:
  # The image, without its tag. In a checkout, set it to where you pushed what `make image` builds.
  repository: gpulease
  # Empty means the chart's appVersion.
  tag: ""
  # Always, IfNotPresent or Never. Also applies to the kube-scheduler image.
  pullPolicy: IfNotPresent
  # Pull secrets for every gpulease pod, as a list of {name: ...}.
  pullSecrets: []

# debug, info, warning or error.
logLevel: info

crds:
  # Install the CRDs, and update them on every upgrade.
  enabled: true
  # Leave the CRDs, and so all leases, ledgers and quotas, in place on uninstall.
  keep: true

rbac:
  # Let the built-in view role read leases and quotas, and edit and admin manage leases.
  aggregate: true

# Add a ResourceQuota for the critical priority classes. Some clusters, such as GKE's, admit no such pod without one.
criticalPodsQuota: true

# Add a SecurityContextConstraints for the device plugin, and let OpenShift choose the other pods' user and group.
openShift: false

api:
  # Requests per second that kube-scheduler and each service may send to the API server.
  qps: 500
  # How many requests may go out at once above that rate.
  burst: 1000

# How cards reach a container: env (NVIDIA's runtime), cdi or devices. The last two make the device plugin privileged.
delivery: env

# Under `delivery: devices`, the host's folder with the driver's lib64/ and bin/. It is mounted at /usr/local/nvidia.
driverDir: ""

# Under `delivery: env`, the runtime class of GPU pods and of the plugin. Empty suits nodes whose default is NVIDIA's.
runtimeClassName: ""

# Put before each card's UUID in NVIDIA_VISIBLE_DEVICES. GPU Operator with CDI needs "runtime.nvidia.com/gpu=".
deviceNamePrefix: ""

# Added to every pod that asks for a GPU, so that GPU nodes can be tainted against other pods.
tolerations:
  - key: nvidia.com/gpu
    operator: Exists
    effect: NoSchedule

# A capped pod's allocations past its grant fail, and it sees its grant as the card.
cap:
  # Whether pods without a gpulease.io/cap annotation are capped.
  default: true
  # Whether pods that are translated from HAMi or Volcano, which cap them too, are.
  translated: true

# A pod with gpulease.io/park has its GPU memory moved to host RAM where it would otherwise be evicted.
parking:
  # Needs driver 580. The device plugin gets the host's cgroups to read, SYS_PTRACE, DAC_OVERRIDE, KILL and no AppArmor.
  enabled: true
  # How long parking or restoring one pod may take. After that, parking is undone, and a restore has failed.
  timeout: 5m
  # Set a time, such as 1h, to evict a parked pod that has waited so long for its cards. Its state is then lost.
  wakeDeadline: none
  # Once a wake has waited this long, a working pod of equal rank that parks is parked for it.
  turn: 2m
  # A parked pod keeps its right of return for this long after its last GPU work.
  returnFor: 24h

# A pod with gpulease.io/movable may be replaced elsewhere, if that lets another request run.
moves:
  # A pod that replaces a moved one is not moved again for this long.
  interval: 1h
  # Have the operator empty nodes by itself, one at a time while nobody waits, as `defrag --apply` does.
  defrag: false

# A pod with gpulease.io/gang-size starts only together with the rest of its gang.
gangs:
  # A gang whose members are not all bound this long after its grant, or after one has left, is taken down.
  startDeadline: 2m
  # Among placements on the fewest nodes, one under a single value of this node label is preferred.
  topologyLabel: topology.kubernetes.io/zone
  # Also make gangs of PodGroups and LeaderWorkerSets. Without it their pods start one by one, with a warning.
  otherMarkers: true

# Waiters that a new node would serve make a node autoscaler add it. See docs/autoscaling.md.
autoscaling:
  # cluster-autoscaler or karpenter. With none, no node is added. The operator may then create pods in its namespace.
  autoscaler: ""
  # The nodes that it can add, in order of preference: name, labels, gpus, model, memory, and optionally taints,
  # allocatable, link and maxNodes.
  nodeShapes: []
  # For this long, a new node without a grant counts as empty, whether or not its device plugin has started.
  startupTimeout: 15m
  # Advertised on GPU nodes, since Cluster Autoscaler takes one with its cloud's GPU label and no GPU resource for unready.
  standInResource: microsoft.com/directx

# For `kubectl gpulease report --since`.
prices:
  # What a whole card costs for an hour, by model, such as {A100: 2.5, L4: 0.7}. The longest name that matches counts.
  perCardHour: {}
  # Shown beside the costs.
  currency: USD

# MIG instances, as an admin has laid them out.
mig:
  # Use each instance as a card. The device plugin gets SYS_ADMIN, which NVIDIA's runtime demands for reading them.
  enabled: false

# Taken off a grant, up to half of it, before GPULEASE_MEMORY_FRACTION is worked out. It is for CUDA's own memory.
contextMiB: 768

# Other tools' requests are rewritten in namespaces labelled gpulease.io/translate=true.
translate:
  # MiB in one unit of HAMi's nvidia.com/gpumem.
  hamiMemoryUnitMiB: 1
  # MiB in one unit of volcano.sh/vgpu-memory.
  volcanoMemoryUnitMiB: 1
  # MiB in one unit of KAI's gpu-memory annotation.
  kaiMemoryUnitMiB: 1
  # MiB in one unit of aliyun.com/gpu-mem.
  gpushareMemoryUnitMiB: 1024

preemption:
  # Let a waiting request evict holders of lower priority, and idle ones that offered to yield.
  enabled: true

queue:
  # After this wait, room is set aside for a request as it comes free, so that small ones cannot starve it.
  starvationAfter: 5m
  # How long that room stays set aside before others may use it again.
  starvationHold: 1h
  # How many waiting pods an extender remembers. kube-scheduler still retries the rest, every five minutes.
  maxWaiters: 10000

leases:
  # A grant whose pod is still unbound after this long is taken back. Any value is safe; a short one wastes slow binds.
  settleAfter: 30s
  # How often the operator checks ledgers and quotas against their holders.
  sweepInterval: 30s
  # How long before a lease expires its owner gets a warning Event.
  expiryWarning: 5m
  # How long a PodDisruptionBudget can protect a pod whose lease has expired.
  evictionGrace: 5m
  # A GPU pod with a longer terminationGracePeriodSeconds is refused, since others may have to wait for it to stop.
  maxTerminationGrace: 1h
  # How long pods run on inside a reservation that was lost, so that it can be restored from a backup.
  restoreGrace: 5m
  # How long a node may be not Ready before its holders are evicted. A pod's own longer toleration is honoured.
  nodeLostAfter: 5m
  # How long the lease of a pod stays visible after it has ended.
  retention: 1h
  # How long a ledger is kept after its Node was deleted.
  ledgerRetention: 1h

overuse:
  # When a pod that uses more than its grant is evicted: protect (when it is in somebody's way), evict (also after the
  # grace) or warn (never).
  policy: protect
  # How long a pod may stay over its grant before the evict policy acts.
  grace: 2m
  # A pod that uses a card without a grant counts as granted nothing, except in these namespaces and in gpulease's own.
  exemptNamespaces: [kube-system, gpu-operator, nvidia-gpu-operator]

serialStart:
  # Whether pods without a gpulease.io/serial-start annotation load one at a time on each card.
  default: false
  # How long a pod that is not yet Ready can keep others at the start gate.
  timeout: 10m

# Security context of the scheduler, webhook and operator pods.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  seccompProfile:
    type: RuntimeDefault

# Security context of their containers.
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]

# A kube-scheduler for GPU pods, with the extender beside it on loopback.
scheduler:
  # The schedulerName that GPU pods get. Empty means gpulease-scheduler, or default-scheduler with attach.enabled.
  name: ""
  image:
    # Any image with kube-scheduler on its PATH.
    repository: registry.k8s.io/kube-scheduler
    # Empty means the cluster's version at install or upgrade, or its first patch where upstream has no such release.
    tag: ""
  # Requests and limits of the kube-scheduler container.
  resources:
    requests: {cpu: 100m, memory: 128Mi}
  # Requests and limits of the extender container. Its memory grows with the number of GPU pods.
  extenderResources:
    requests: {cpu: 100m, memory: 192Mi}
    limits: {memory: 2Gi}
  # Run no kube-scheduler, and serve the extender to yours over mutual TLS. See docs/install.md.
  attach:
    # Turn this on only once your kube-scheduler is configured: until then, GPU pods get no grant.
    enabled: false
    # A Secret in the release's namespace with tls.crt and tls.key (the extender's) and ca.crt (signs the client's).
    tlsSecret: gpulease-extender-tls
    # A fixed address for the Service gpulease-extender, for schedulers that cannot use the cluster's DNS.
    clusterIP: ""
  # One kube-scheduler leads and the others stand by. With more than one, a PodDisruptionBudget is added.
  replicas: 2
  # GPU pods must not be able to preempt their own scheduler.
  priorityClassName: system-cluster-critical
  # Where the pods may run.
  nodeSelector: {}
  # Taints that the pods tolerate.
  tolerations: []
  # Affinity of the pods. They spread over nodes without it.
  affinity: {}
  # Extra annotations on the pods.
  podAnnotations: {}

# Admits pods and renewals. While no replica answers, new GPU pods are refused; other pods are not affected.
webhook:
  # With more than one, a PodDisruptionBudget is added.
  replicas: 2
  # The port that the API server calls on the pods. Private GKE clusters allow only 443 and 10250 by default.
  port: 8443
  # Use the node's network, where the API server cannot reach pod addresses (EKS with an overlay network).
  hostNetwork: false
  # Requests and limits of the container.
  resources:
    requests: {cpu: 50m, memory: 128Mi}
    limits: {memory: 512Mi}
  # GPU pods must not be able to preempt the webhook that admits their replacements.
  priorityClassName: system-cluster-critical
  # Where the pods may run.
  nodeSelector: {}
  # Taints that the pods tolerate.
  tolerations: []
  # Affinity of the pods. They spread over nodes without it.
  affinity: {}
  # Extra annotations on the pods.
  podAnnotations: {}

# Grants and ends leases, evicts and sweeps.
operator:
  # All replicas are active. With more than one, a PodDisruptionBudget is added.
  replicas: 2
  # Requests and limits of the container. Its memory grows with the number of GPU pods.
  resources:
    requests: {cpu: 50m, memory: 192Mi}
    limits: {memory: 2Gi}
  # GPU pods must not be able to preempt the operator that ends their leases.
  priorityClassName: system-cluster-critical
  # Where the pods may run.
  nodeSelector: {}
  # Taints that the pods tolerate.
  tolerations: []
  # Affinity of the pods. They spread over nodes without it.
  affinity: {}
  # Extra annotations on the pods.
  podAnnotations: {}

# Runs on each node labelled gpulease.io/enabled=true.
devicePlugin:
  # GPU containers on a node, and as many capped ones. Do not lower it while pods run: they would fail at a kubelet restart.
  slots: 256
  # Memory kept back on each card, on top of the driver's own reserve. With parking, it is 32 at least.
  marginMiB: 256
  # The size to assume for cards that share the host's memory and report none. With 0 they are left out.
  unifiedMemoryMiB: 0
  # How often the cards are read.
  probeInterval: 5s
  # How long a reading may take before the node stops admitting pods.
  probeTimeout: 10s
  # A holder is shown as idle after this long without GPU work. Yielding has its own time.
  idleAfter: 5m
  # Xids that change nothing: NVIDIA's catalog says to ignore them, or to restart only the program.
  ignoredXids: [
    8, 11, 13, 25, 31, 32, 37, 38, 39, 40, 41, 43, 44, 45, 60, 63, 66, 67, 68, 69, 70, 71, 72, 75, 76, 77, 80, 82, 83,
    84, 85, 86, 88, 89, 92, 93, 94, 96, 97, 98, 99, 100, 101, 102, 103, 104, 105, 106, 107, 109, 121, 126, 127, 128,
    129, 130, 131, 132, 133, 134, 135, 137, 139, 141, 152, 153, 154, 157, 160, 161
  ]
  # Xids that evict a card's holders, and close it until it is reset. One in neither list closes it for five minutes.
  fatalXids: [46, 48, 62, 64, 79, 95, 110, 119, 120, 136, 140, 143, 151, 155, 156, 158]
  # The host directory that holds the kubelet's device-plugins/ and pod-resources/.
  kubeletDir: /var/lib/kubelet
  # The host directory for the cap's library and each container's files. It must allow exec, and outlast a reboot.
  stateDir: /var/lib/gpulease
  # How many nodes an upgrade restarts the plugin on at once, as a number or a percentage.
  maxUnavailable: 1
  # Requests and limits of the container. The limit must hold the self-test, which parks a CUDA context in this RAM.
  resources:
    requests: {cpu: 20m, memory: 128Mi}
    limits: {memory: 2Gi}
  # Root without capabilities, because the kubelet's sockets belong to root. SELinux hosts need privileged: true.
  securityContext:
    runAsUser: 0
    runAsGroup: 0
    allowPrivilegeEscalation: false
    readOnlyRootFilesystem: true
    capabilities:
      drop: [ALL]
    seccompProfile:
      type: RuntimeDefault
  # No GPU container starts on a node without its plugin.
  priorityClassName: system-node-critical
  # Labels that a node needs besides gpulease.io/enabled=true.
  nodeSelector: {}
  # Nodes opt in by label, so every taint is tolerated.
  tolerations:
    - operator: Exists
  # Affinity of the pods.
  affinity: {}
  # Extra annotations on the pods.
  podAnnotations: {}
  # Extra variables of the container.
  extraEnv: []
  # Extra volumes of the pod.
  extraVolumes: []
  # Extra mounts of the container.
  extraVolumeMounts: []

# These need the Prometheus Operator's CRDs, or Grafana's dashboard sidecar.
monitoring:
  serviceMonitor:
    # Create a metrics Service and a ServiceMonitor that scrapes every gpulease pod.
    enabled: false
    # How often to scrape.
    interval: 30s
    # Labels by which your Prometheus selects ServiceMonitors.
    labels: {}
  rules:
    # Create a PrometheusRule with the alerts in files/alerts.yaml.
    enabled: false
    # Labels by which your Prometheus selects rules.
    labels: {}
  dashboard:
    # Create a ConfigMap with the dashboard in files/dashboard.json.
    enabled: false
    # Labels by which Grafana's sidecar finds dashboards.
    labels:
      grafana_dashboard: "1"
