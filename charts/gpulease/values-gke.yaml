# For GKE, whose nodes have no NVIDIA toolkit. See docs/install.md for the node pool.
delivery: devices
driverDir: /home/kubernetes/bin/nvidia

devicePlugin:
  # Container-Optimized OS runs no program from /var.
  stateDir: /home/kubernetes/bin/gpulease

# A private cluster's control plane reaches only this port and 443.
webhook:
  port: 10250
