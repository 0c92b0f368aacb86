# Two copies of a model that each span two pods. Each copy starts whole. It needs the LeaderWorkerSet controller.
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: llama
spec:
  replicas: 2
  # With LeaderReady there would be no workers to start with the leader.
  startupPolicy: LeaderCreated
  leaderWorkerTemplate:
    size: 2
    restartPolicy: RecreateGroupOnPodRestart
    workerTemplate:
      metadata:
        annotations:
          # A leader without a GPU needs this line to be in the gang.
          gpulease.io/gang-size: "2"
          gpulease.io/gpus: "4"
      spec:
        containers:
          - name: serve
            image: registry.example.com/llama-server
