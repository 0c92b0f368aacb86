# For k3s with the NVIDIA container toolkit installed on the host. k3s finds the toolkit when it starts, and offers it
# as this runtime class without making it the default.
runtimeClassName: nvidia
