"""The kubelet's side of the plugin: registration, slots, and the call before each container starts."""
