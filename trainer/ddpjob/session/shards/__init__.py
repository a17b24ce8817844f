"""Saving and finding sharded state, where every rank has slots of its own and all of them act together."""
