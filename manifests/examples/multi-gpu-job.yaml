# A Job on two whole cards of one node, for at most twelve hours. The cards are free again as soon as it ends.
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  backoffLimit: 2
  template:
    metadata:
      annotations:
        gpulease.io/gpus: "2"
        gpulease.io/models: A100,H100
        gpulease.io/ttl: 12h
    spec:
      restartPolicy: Never
      containers:
        - name: train
          image: pytorch/pytorch:2.5.1-cuda12.4-cudnn9-runtime
          command:
            - python
            - -c
            - |
              import torch
              model = torch.nn.DataParallel(torch.nn.Linear(4096, 4096)).cuda()
              optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
              for step in range(1000):
                  optimizer.zero_grad()
                  model(torch.randn(256, 4096, device="cuda")).square().mean().backward()
                  optimizer.step()
              print("trained on", torch.cuda.device_count(), "GPUs")
