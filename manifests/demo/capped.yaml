# On a simulated node, it tries to take more than its grant.
apiVersion: v1
kind: Pod
metadata:
  name: greedy
  annotations:
    gpulease.io/memory: 8Gi
    gpulease.io/cap: "true"
    sandbox.gpulease.io/uses: 20Gi
spec:
  containers:
    - name: main
      image: docker.io/library/debian:bookworm-slim
      command: [sleep, infinity]
  terminationGracePeriodSeconds: 1
