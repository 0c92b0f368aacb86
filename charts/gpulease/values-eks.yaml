# For EKS on Amazon Linux 2023's NVIDIA image, whose default runtime is NVIDIA's. These are the chart's defaults.
delivery: env
runtimeClassName: ""
