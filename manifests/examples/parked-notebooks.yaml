# Ten notebooks that each need most of a card, on one card of 24Gi.
#
# One that has done no GPU work for two minutes is parked when another needs the room. Its kernel and its variables
# stay, and its next CUDA call wakes it. gpulease adds 20Gi to each pod's RAM, so the node needs 240Gi for all ten.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: notebook
spec:
  replicas: 10
  serviceName: notebook
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: notebook}
  template:
    metadata:
      labels: {app: notebook}
      annotations:
        gpulease.io/memory: 20Gi
        gpulease.io/yield-when-idle: 2m
        gpulease.io/park: "true"
    spec:
      containers:
        - name: jupyter
          image: quay.io/jupyter/pytorch-notebook:cuda12-latest
          ports:
            - {name: http, containerPort: 8888}
          resources:
            requests: {memory: 4Gi}
