# For nodes set up by NVIDIA's GPU Operator 25.10 or later, which enables CDI and leaves the default runtime alone.
# With CDI off, as in earlier releases, also set deviceNamePrefix to "". See docs/install.md.
# Install the GPU Operator with devicePlugin.enabled=false. From 26.7, also see there for devicePlugin.nodeSelector.
runtimeClassName: nvidia

# A bare UUID is looked up in a CDI spec that names only "all". With this prefix the runtime makes a spec on the spot.
deviceNamePrefix: runtime.nvidia.com/gpu=

devicePlugin:
  # The plugin holds the driver open. It leaves a node while the operator replaces the driver, and then comes back.
  affinity:
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms:
          - matchExpressions:
              - key: nvidia.com/gpu.deploy.container-toolkit
                operator: NotIn
                values: [paused-for-driver-upgrade]
              - key: nvidia.com/gpu.deploy.client
                operator: NotIn
                values: [paused-for-driver-upgrade, paused-for-mig-change]
