# More than the pods in sharing.yaml leave free.
apiVersion: v1
kind: Pod
metadata:
  name: trainer
  annotations:
    gpulease.io/memory: 32Gi
spec:
  containers:
    - name: main
      image: docker.io/library/debian:bookworm-slim
      command: [sleep, infinity]
  terminationGracePeriodSeconds: 1
