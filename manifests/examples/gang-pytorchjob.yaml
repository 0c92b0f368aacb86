# A master and three workers, which start together or not at all. It needs Kubeflow's training operator.
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: finetune
spec:
  pytorchReplicaSpecs:
    Master:
      replicas: 1
      restartPolicy: OnFailure
      template: &pod
        metadata:
          annotations:
            gpulease.io/gang-size: "4"
            gpulease.io/memory: 30Gi
        spec:
          containers:
            - name: pytorch
              image: pytorch/pytorch:2.5.1-cuda12.4-cudnn9-runtime
              command: [python, /workspace/train.py]
    Worker:
      replicas: 3
      restartPolicy: OnFailure
      template: *pod
