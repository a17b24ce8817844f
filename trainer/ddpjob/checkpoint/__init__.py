"""Checkpoints and snapshots as bytes. No torch, so that an agent can commit after its workers have died."""
