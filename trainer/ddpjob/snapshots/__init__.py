"""Snapshots as bytes in shared memory. No torch, so that an agent can commit one after its workers have died."""
