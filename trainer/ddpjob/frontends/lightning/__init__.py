"""Protects Lightning's `Trainer.fit`, with no change to the script.

It works whether the script imports `lightning` or `pytorch_lightning`.
"""

from ddpjob.frontends.lightning.entry import install

__all__ = ["install"]
