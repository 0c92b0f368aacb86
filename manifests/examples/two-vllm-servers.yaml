# Two vLLM servers that share one card of 40Gi or more. Packing puts them together.
#
# Under the cap, each sees its grant as the whole card, so it needs no --gpu-memory-utilization. Without the cap, pass
# --gpu-memory-utilization=$(GPULEASE_MEMORY_FRACTION).
#
# vLLM sizes its cache by measuring the card while it loads. With serial-start, the second server waits until the
# first is Ready, which is why both need a readiness probe.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: chat
spec:
  # A rolling update would need room for the old and the new server at once.
  strategy:
    type: Recreate
  selector:
    matchLabels: {app: chat}
  template:
    metadata:
      labels: {app: chat}
      annotations:
        gpulease.io/memory: 24Gi
        gpulease.io/cap: "true"
        gpulease.io/serial-start: "true"
    spec:
      containers:
        - name: vllm
          image: vllm/vllm-openai:latest
          args:
            - Qwen/Qwen2.5-7B-Instruct
            - --max-model-len=8192
          ports:
            - {name: http, containerPort: 8000}
          readinessProbe:
            httpGet: {path: /health, port: http}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: code
spec:
  # A rolling update would need room for the old and the new server at once.
  strategy:
    type: Recreate
  selector:
    matchLabels: {app: code}
  template:
    metadata:
      labels: {app: code}
      annotations:
        gpulease.io/memory: 12Gi
        gpulease.io/cap: "true"
        gpulease.io/serial-start: "true"
    spec:
      containers:
        - name: vllm
          image: vllm/vllm-openai:latest
          args:
            - Qwen/Qwen2.5-Coder-1.5B-Instruct
            - --max-model-len=8192
          ports:
            - {name: http, containerPort: 8000}
          readinessProbe:
            httpGet: {path: /health, port: http}
