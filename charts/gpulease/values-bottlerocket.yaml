# For Bottlerocket's NVIDIA variants, which ignore NVIDIA_VISIBLE_DEVICES. The node must have NVIDIA's CDI spec.
delivery: cdi
