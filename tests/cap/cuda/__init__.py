"""The library and the plugin with NVIDIA's real libcuda, on the fake kernel driver."""
