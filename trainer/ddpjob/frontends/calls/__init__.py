"""What the front ends for Hugging Face's `Trainer` and for Lightning share.

A "call" here is one `train()` or `fit()`. The framework owns its loop, so ddpjob follows that loop by wrapping the
framework's methods.
"""
