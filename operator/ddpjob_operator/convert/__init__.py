"""Turns Kubeflow's PyTorchJobs and TrainJobs into DDPJobs, and names what has no equivalent."""

from ddpjob_operator.convert.file import Conversion, convert

__all__ = ["Conversion", "convert"]
