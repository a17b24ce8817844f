"""The ways in. Each adapts one kind of script to a `Session`, and knows nothing of the others."""
