"""The lifecycle on this machine: each node is an agent process."""
