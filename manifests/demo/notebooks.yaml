# Two notebooks that do not fit on one 80Gi card together.
apiVersion: v1
kind: Pod
metadata:
  name: first
  annotations:
    gpulease.io/memory: 60Gi
    gpulease.io/park: "true"
    gpulease.io/yield-when-idle: 2s
    sandbox.gpulease.io/idle: "true"
spec:
  containers:
    - name: main
      image: docker.io/library/debian:bookworm-slim
      command: [sleep, infinity]
  terminationGracePeriodSeconds: 1
---
apiVersion: v1
kind: Pod
metadata:
  name: second
  annotations:
    gpulease.io/memory: 60Gi
    gpulease.io/park: "true"
    gpulease.io/yield-when-idle: 2s
    sandbox.gpulease.io/idle: "true"
spec:
  containers:
    - name: main
      image: docker.io/library/debian:bookworm-slim
      command: [sleep, infinity]
  terminationGracePeriodSeconds: 1
