"""The front ends: one adapter for each kind of training script that ddpjob supports.

A front end tells the `Session`, the core that saves and restores, which objects make up the state, when a step is done,
and when it is safe to save. No front end imports another. `calls/` and `rewind/` hold code that several of them share,
and `observer.py` only counts the steps of a script that none of them can protect.
"""
