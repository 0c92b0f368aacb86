# Kueue admits Jobs while their GPU memory is within the queue's quota, and gpulease then places their pods.
# See docs/kueue.md for the one setting that Kueue's own configuration needs.
apiVersion: kueue.x-k8s.io/v1beta2
kind: ResourceFlavor
metadata:
  name: gpulease
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: ClusterQueue
metadata:
  name: gpus
spec:
  namespaceSelector: {}
  resourceGroups:
    - coveredResources:
        [cpu, memory, gpulease.io/total-memory, gpulease.io/gpus, gpulease.io/slot, gpulease.io/capped-slot]
      flavors:
        - name: gpulease
          resources:
            - {name: cpu, nominalQuota: 64}
            - {name: memory, nominalQuota: 256Gi}
            - {name: gpulease.io/total-memory, nominalQuota: 40Gi}
            - {name: gpulease.io/gpus, nominalQuota: 8}
            # Kueue sees these on plain pods, and admits nothing that has a resource which its queue does not cover.
            - {name: gpulease.io/slot, nominalQuota: 100k}
            - {name: gpulease.io/capped-slot, nominalQuota: 100k}
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: LocalQueue
metadata:
  name: gpus
spec:
  clusterQueue: gpus
---
apiVersion: batch/v1
kind: Job
metadata:
  generateName: train-
  labels:
    kueue.x-k8s.io/queue-name: gpus
spec:
  suspend: true
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: train
          image: nvidia/cuda:12.8.0-base-ubuntu24.04
          command: [nvidia-smi]
          resources:
            limits:
              gpulease.io/memory: 8Gi
              gpulease.io/gpus: 2
