"""`ddpjob report`: a job's output folder as one page that needs no server, network or script."""

from ddpjob_operator.report.folder import write_report

__all__ = ["write_report"]
