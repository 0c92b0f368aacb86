"""Moving a pod's GPU memory to host RAM and back."""
