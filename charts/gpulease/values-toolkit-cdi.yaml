# For an NVIDIA toolkit before 1.18 with systemd cgroups, where `systemctl daemon-reload` takes away the cards that
# NVIDIA_VISIBLE_DEVICES gave. Run `nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml` on each node first.
delivery: cdi
