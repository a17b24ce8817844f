"""Looks into a running job by asking its agents: for stacks, a profile, a checkpoint now, or a rank's debugger.

An agent is our process in each pod, which starts and watches that pod's workers.
"""
