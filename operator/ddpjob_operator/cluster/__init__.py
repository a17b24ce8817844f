"""The Kubernetes operator: it watches DDPJobs and their pods, and carries out what `lifecycle/` decides.

`__main__.py` wires the process together, and `reconciler.py` is one pass over one job.
"""
