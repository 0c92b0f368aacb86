"""Churn and faults on the real control plane, judged by an auditor. Run it with `python -m tests.soak`."""
