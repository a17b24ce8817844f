"""Tells how the workers are doing: their pace, a hang, and why one has failed."""
