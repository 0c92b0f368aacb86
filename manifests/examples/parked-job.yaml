# A training job that is parked when a higher priority needs its card, and goes on from the same step afterwards.
apiVersion: batch/v1
kind: Job
metadata:
  name: finetune
spec:
  template:
    metadata:
      labels: {app: finetune}
      annotations:
        gpulease.io/memory: 30Gi
        gpulease.io/park: "true"
    spec:
      restartPolicy: Never
      containers:
        - name: train
          image: pytorch/pytorch:latest
          command: [python, /workspace/train.py]
          resources:
            requests: {memory: 8Gi}
