# For AKS's GPU node pools, whose default runtime is NVIDIA's.
delivery: env
runtimeClassName: ""
