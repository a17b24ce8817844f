"""Checkpoints as files: their manifest, and the folder on a volume or in a bucket that holds them.

Nothing here imports torch, so the agent and the client can write and check a checkpoint too.
"""
