"""The state of a run as tensors: how it is copied into a snapshot, and how it comes back."""
