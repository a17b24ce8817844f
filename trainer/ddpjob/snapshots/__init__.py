"""Snapshots: copies of the training state in shared memory, and the means by which ranks take one together.

This package handles them as plain bytes and never imports torch. So an agent can commit a snapshot, which means writing
it to storage as a checkpoint, after its workers have died.
"""
