# Memory that stays yours while pods come and go. It has room for two servers, so a rolling update never has to queue.
#
# It ends after a day unless you run `kubectl gpulease renew serving`.
apiVersion: gpulease.io/v1alpha1
kind: GPULease
metadata:
  name: serving
spec:
  memory: 20Gi
  ttl: 1d
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: server
spec:
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app: server}
  template:
    metadata:
      labels: {app: server}
      annotations:
        gpulease.io/lease: serving
        gpulease.io/memory: 10Gi
    spec:
      containers:
        - name: server
          image: nvidia/cuda:12.4.1-base-ubuntu22.04
          command: [sh, -c, "echo using $GPULEASE_MEMORY_MIB MiB of $GPULEASE_DEVICES; exec sleep infinity"]
