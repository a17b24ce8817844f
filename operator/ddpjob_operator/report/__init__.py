"""`ddpjob report`: turns a job's output folder into one HTML file that needs no server, network or JavaScript."""

from ddpjob_operator.report.folder import write_report

__all__ = ["write_report"]
