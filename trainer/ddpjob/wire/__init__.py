"""The messages and shared memory through which operator, agent and workers talk. Nothing here imports torch."""
