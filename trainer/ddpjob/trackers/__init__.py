"""Carries the values that a script reports to `metrics.jsonl`, and from there to the experiment trackers.

The trackers are TensorBoard and Weights & Biases. Nothing here may import torch, since the agent runs this code too.
"""
