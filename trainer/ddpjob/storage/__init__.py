"""Checkpoints by name: their manifest, and the folder on the volume that holds them. No torch."""
