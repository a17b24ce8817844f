"""Watches a node's workers from the outside: how fast they step, whether they hang, and why one has failed."""
