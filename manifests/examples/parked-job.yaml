# A training job that is parked when a higher priority needs its card, and goes on from the same step afterwards.
# It needs the chart's parking.enabled.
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
      # If it waits for longer than parking.wakeDeadline, it is evicted, and the Job starts it again.
      restartPolicy: Never
      containers:
        - name: train
          image: pytorch/pytorch:latest
          command: [python, /workspace/train.py]
          resources:
            requests: {memory: 8Gi}
