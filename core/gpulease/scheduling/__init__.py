"""Runs the planner for a queue, and writes its nominations: in the extender and in the operator alike."""
