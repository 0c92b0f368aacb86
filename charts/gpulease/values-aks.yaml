# For AKS's GPU node pools, whose default runtime is NVIDIA's.
delivery: env
runtimeClassName: ""

# Its GPU nodes always carry the label that makes the autoscaler wait for a GPU resource. Used only with an autoscaler.
autoscaling:
  standInResource: microsoft.com/directx
