"""The HTTP service through which agents report their state and get their orders, on a cluster and on this machine.

An agent is our process in each pod, which starts and watches that pod's workers. It calls this service by long poll.
"""
