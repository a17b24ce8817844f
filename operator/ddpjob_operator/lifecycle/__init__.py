"""The rules of a job's life: when its workers start, what a fault leads to, and when it ends. Start at `decide.py`.

The rules are pure functions, (spec, status, observed nodes, time) -> (status, actions), with no I/O and no clock. A
back end (`cluster/` or `local/`) observes the nodes and carries out the actions, so both follow the same rules. An
attempt is one start of the workers, and its members are the pods that take part. Each pod runs an agent, our process
that starts the pod's workers and reports on them.
"""
