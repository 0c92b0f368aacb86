# The team owns the card and leaves it idle, so a pod from outside may borrow it.
apiVersion: v1
kind: Namespace
metadata:
  name: research
---
apiVersion: gpulease.io/v1alpha1
kind: GPUTeam
metadata:
  name: research
spec:
  namespaces: [research]
  gpus:
    - {guaranteed: 1}
---
apiVersion: v1
kind: Pod
metadata:
  name: borrower
  annotations:
    gpulease.io/gpus: "1"
spec:
  containers:
    - name: main
      image: docker.io/library/debian:bookworm-slim
      command: [sleep, infinity]
  terminationGracePeriodSeconds: 1
