# For AKS's GPU node pools, whose default runtime is NVIDIA's. These are the chart's defaults.
delivery: env
runtimeClassName: ""
