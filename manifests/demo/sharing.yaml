# Two pods that fit together on one 80Gi card.
apiVersion: v1
kind: Pod
metadata:
  name: chat
  annotations:
    gpulease.io/memory: 40Gi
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
  name: embeddings
  annotations:
    gpulease.io/memory: 24Gi
spec:
  containers:
    - name: main
      image: docker.io/library/debian:bookworm-slim
      command: [sleep, infinity]
  terminationGracePeriodSeconds: 1
