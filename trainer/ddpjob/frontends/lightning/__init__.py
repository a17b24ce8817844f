"""Protects Lightning's `Trainer.fit` under both package names, with no change to the script."""

from ddpjob.frontends.lightning.entry import install

__all__ = ["install"]
