"""Saves and finds sharded state, as under FSDP, where no rank holds the whole model or optimizer.

So every rank copies its own share into snapshot memory of its own, and all ranks must do that at the same step.
"""
