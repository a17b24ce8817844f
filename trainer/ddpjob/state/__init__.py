"""Turns a run's models, optimizers and other objects into the tensors and bytes of a snapshot, and back again.

These modules know how to save each kind of state. `session/` decides when to save, and defines the terms used here.
"""
