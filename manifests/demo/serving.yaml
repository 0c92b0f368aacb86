# Two replicas of a model server, and a Service that prefers those that are awake.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: model
spec:
  replicas: 2
  selector:
    matchLabels: {app: model}
  template:
    metadata:
      labels: {app: model}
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
kind: Service
metadata:
  name: model
spec:
  selector:
    app: model
    gpulease.io/serving: "true"
  ports:
    - port: 80
