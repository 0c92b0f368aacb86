# A notebook that keeps its memory for as long as nobody else needs it.
#
# After 30 minutes without GPU work, a waiting request of equal or higher priority may take its place. The Deployment
# then queues a new pod, which starts when there is room again. Mount a volume for your files: the pod's own are lost.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: notebook
spec:
  strategy:
    type: Recreate
  selector:
    matchLabels: {app: notebook}
  template:
    metadata:
      labels: {app: notebook}
      annotations:
        gpulease.io/memory: 16Gi
        gpulease.io/yield-when-idle: 30m
    spec:
      containers:
        - name: jupyter
          image: quay.io/jupyter/pytorch-notebook:cuda12-latest
          ports:
            - {name: http, containerPort: 8888}
