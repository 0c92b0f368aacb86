"""The public names: annotations, labels and resources. Released names never change."""

from typing import Any

Json = dict[str, Any]

GROUP = "gpulease.io"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"

REQUEST_PREFIX = "gpulease.io/"
GRANT_PREFIX = "grant.gpulease.io/"

GRANT_ID = GRANT_PREFIX + "id"
GRANT_NODE = GRANT_PREFIX + "node"
GRANT_DEVICES = GRANT_PREFIX + "devices"
GRANT_VISIBLE_DEVICES = GRANT_PREFIX + "visible-devices"
GRANT_MEMORY_MIB = GRANT_PREFIX + "memory-mib"
GRANT_MEMORY_FRACTION = GRANT_PREFIX + "memory-fraction"
GRANT_CAPPED_FRACTION = GRANT_PREFIX + "capped-memory-fraction"
GRANT_CERTAIN_MIB = GRANT_PREFIX + "certain-mib"
GRANT_MAX_MIB = GRANT_PREFIX + "max-mib"
GRANT_LIBRARY = GRANT_PREFIX + "library"
GRANT_UNCAPPED = GRANT_PREFIX + "uncapped"
GRANT_AMENDMENT = GRANT_PREFIX + "amendment"
GRANT_RESERVATION = GRANT_PREFIX + "reservation"
GRANT_TIME = GRANT_PREFIX + "time"
GRANT_FENCE = GRANT_PREFIX + "fence"
GRANT_WAKE = GRANT_PREFIX + "wake"

GRANT_REVOKED_AT = GRANT_PREFIX + "revoked-at"
GRANT_AFTER_YIELD = GRANT_PREFIX + "after-yield"
GRANT_YIELDS = GRANT_PREFIX + "yields"  # on a pod and on its lease
GRANT_RENEWAL = GRANT_PREFIX + "renewal"
GRANT_STANDS_IN = GRANT_PREFIX + "stands-in"
GRANT_GANG = GRANT_PREFIX + "gang"
GRANT_GANG_SIZE = GRANT_PREFIX + "gang-size"
GRANT_GANG_SOURCES = GRANT_PREFIX + "gang-sources"
GRANT_PLACE = GRANT_PREFIX + "place"
# Admission writes these, for what the scheduler cannot tell from the request.
GRANT_DEFAULTS = GRANT_PREFIX + "defaults"
GRANT_WANTS_LIBRARY = GRANT_PREFIX + "wants-library"
GRANT_SANDBOXED = GRANT_PREFIX + "sandboxed"
# What a pod wants the cap's library for: to be capped, or only so that its node can tell when it is idle.
FOR_CAP, FOR_IDLENESS = "cap", "idleness"

GANG, GANG_SIZE = REQUEST_PREFIX + "gang", REQUEST_PREFIX + "gang-size"
GANG_GATE = "gpulease.io/gang"

# A pod gets this condition before gpulease ends it through no fault of its own.
INTERRUPTED_CONDITION = "gpulease.io/Interrupted"

ENDED_ANNOTATION = "gpulease.io/ended"
MANAGED_LABEL = "gpulease.io/managed"
SERVING_LABEL = "gpulease.io/serving"
NODE_LABEL = "gpulease.io/node"
POD_LABEL = "gpulease.io/pod"
CONTROLLER_LABEL = "gpulease.io/controller"
ENABLED_LABEL = "gpulease.io/enabled"
TRANSLATE_LABEL = "gpulease.io/translate"

WORKLOAD_ANNOTATION = "gpulease.io/workload"  # on a pod's lease
SPLIT_LABEL = "gpulease.io/split"  # on the lease of a pod whose containers have parts of their own
PLACEHOLDER_LABEL = "gpulease.io/placeholder"
COUNTED_LABEL = "gpulease.io/counted"
KEPT_ANNOTATION = "gpulease.io/kept"  # lists those of the autoscalers' annotations that gpulease has set
CLUSTER_AUTOSCALER, KARPENTER = "cluster-autoscaler", "karpenter"
# On a node, with the value "true", each keeps its autoscaler from removing that.
KEEP_ANNOTATIONS = {
    CLUSTER_AUTOSCALER: "cluster-autoscaler.kubernetes.io/scale-down-disabled",
    KARPENTER: "karpenter.sh/do-not-disrupt",
}
DELETION_COST = "controller.kubernetes.io/pod-deletion-cost"
HEARTBEAT_NAME = "gpulease-operator"
HOSTNAME_LABEL = "kubernetes.io/hostname"
NO_BACKUP_LABEL = "velero.io/exclude-from-backup"
SLOT_RESOURCE = "gpulease.io/slot"
CAPPED_SLOT_RESOURCE = "gpulease.io/capped-slot"
SLOT_RESOURCES = (SLOT_RESOURCE, CAPPED_SLOT_RESOURCE)
# A request, spelt as a container's limits. No node has these, and kube-scheduler is told to pass over them.
MEMORY_RESOURCE, GPUS_RESOURCE = "gpulease.io/memory", "gpulease.io/gpus"
REQUEST_RESOURCES = (MEMORY_RESOURCE, GPUS_RESOURCE)
KUEUE_PREFIX = "kueue.x-k8s.io/"
KUEUE_QUEUE_LABEL = KUEUE_PREFIX + "queue-name"
# Kueue makes this of the two limits above, by a rule in its own configuration.
TOTAL_MEMORY_RESOURCE = "gpulease.io/total-memory"
# The name of NVIDIA's DRA driver, which is also its class of whole cards, and its class of MIG instances.
NVIDIA_DRIVER, NVIDIA_MIG_CLASS = "gpu.nvidia.com", "mig.nvidia.com"
NVIDIA_RESOURCE = "nvidia.com/gpu"
# What the device plugins of NVIDIA, HAMi, Volcano and gpushare offer. They know nothing of our ledgers.
RIVAL_RESOURCES = (NVIDIA_RESOURCE, "volcano.sh/vgpu-", "volcano.sh/gpu-", "aliyun.com/gpu-")

# What a ledger's `status.features` may say that its node offers.
CAP_FEATURE, PARK_FEATURE, ELASTIC_FEATURE = "cap", "park", "elastic"
GANG_FEATURE, MIG_FEATURE, MOVE_FEATURE = "gang", "mig", "move"  # only in `status.requires`
