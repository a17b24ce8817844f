"""Carries reported values to metrics.jsonl, and from there to TensorBoard and Weights & Biases. No torch."""
