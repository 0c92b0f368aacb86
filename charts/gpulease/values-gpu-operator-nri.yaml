# For GPU Operator in NRI mode, which makes no runtime class. Give this after values-gpu-operator.yaml.
delivery: cdi
