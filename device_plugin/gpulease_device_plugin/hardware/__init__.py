"""The real Machine: cards through NVML, and processes through /proc."""
