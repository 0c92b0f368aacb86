"""The operator's decisions, as pure functions from facts to a `Decision`. No I/O and no clock.

A reconciler reads the facts, calls the function here, and applies what it returns.
"""
