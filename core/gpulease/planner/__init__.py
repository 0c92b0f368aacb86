"""The one planner: where a request goes, who gives way for it, or why it waits.

`plan.plan` is the entry point. It reads a `Snapshot`, does no I/O, and changes nothing. The extender, the operator,
the command line and the benchmarks all get their answers here, and their order from `queue.Queue`.
"""
