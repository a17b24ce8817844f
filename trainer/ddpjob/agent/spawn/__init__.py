"""Starts and ends a node's workers.

To restart quickly, workers are forked from the warm process, which has already imported torch.
"""
