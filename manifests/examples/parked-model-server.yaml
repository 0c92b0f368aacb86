# One of many models that share cards by parking. docs/serving.md explains each part.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: chat
spec:
  replicas: 2
  selector:
    matchLabels: {app: chat}
  template:
    metadata:
      labels: {app: chat}
      annotations:
        gpulease.io/memory: 24Gi
        gpulease.io/park: "true"
        gpulease.io/yield-when-idle: 30s
    spec:
      containers:
        - name: vllm
          image: vllm/vllm-openai:latest
          args: [Qwen/Qwen2.5-7B-Instruct, --max-model-len=8192]
          ports:
            - {name: http, containerPort: 8000}
          # The model must have answered once. From then on, no probe may need the GPU or wait behind a request.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 240
          readinessProbe:
            tcpSocket: {port: http}
---
apiVersion: v1
kind: Service
metadata:
  name: chat
spec:
  selector:
    app: chat
    gpulease.io/serving: "true"
  ports:
    - {name: http, port: 80, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: chat
spec:
  minAvailable: 1
  selector:
    matchLabels: {app: chat}
