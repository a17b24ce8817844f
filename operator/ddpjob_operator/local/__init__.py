"""Runs a job on this machine, for `ddpjob run` and `LocalClient`.

It carries out the same `lifecycle/` decisions as the operator, with an agent process in place of each pod.
"""
