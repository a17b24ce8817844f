"""Protects Hugging Face's `Trainer` and its subclasses, with no change to the script."""

from ddpjob.frontends.hugging_face.entry import install

__all__ = ["install"]
