"""The agent: the process that runs one node of a job. In a pod it is PID 1.

It starts, watches and kills the node's workers as the operator directs, and serves /metrics. It also owns the memory
that holds the workers' snapshots, so that a snapshot outlives the worker that took it.
"""
