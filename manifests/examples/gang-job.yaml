# Four workers with two whole cards each. They start together or not at all.
apiVersion: batch/v1
kind: Job
metadata:
  name: ring
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  template:
    metadata:
      annotations:
        gpulease.io/gang-size: "4"
        gpulease.io/gpus: "2"
    spec:
      restartPolicy: Never
      subdomain: ring
      containers:
        - name: train
          image: pytorch/pytorch:2.5.1-cuda12.4-cudnn9-runtime
          command:
            - torchrun
            - --nnodes=4
            - --nproc-per-node=2
            - --node-rank=$(JOB_COMPLETION_INDEX)
            - --master-addr=ring-0.ring
            - /workspace/train.py
          resources:
            requests: {cpu: "4", memory: 16Gi}
---
# The workers find each other through this.
apiVersion: v1
kind: Service
metadata:
  name: ring
spec:
  clusterIP: None
  selector: {batch.kubernetes.io/job-name: ring}
