# Inside its team's guarantee.
apiVersion: v1
kind: Pod
metadata:
  name: owner
  namespace: research
  annotations:
    gpulease.io/gpus: "1"
spec:
  containers:
    - name: main
      image: docker.io/library/debian:bookworm-slim
      command: [sleep, infinity]
  terminationGracePeriodSeconds: 1
