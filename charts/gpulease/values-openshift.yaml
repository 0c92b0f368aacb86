# For OpenShift, after values-gpu-operator.yaml. The GPU Operator must have CDI on, or CRI-O has no nvidia handler.
openShift: true

devicePlugin:
  # SELinux keeps any other container from the kubelet's sockets and from the host's processes.
  securityContext:
    privileged: true
    allowPrivilegeEscalation: true
