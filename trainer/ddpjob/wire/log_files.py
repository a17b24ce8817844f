"""The format of the workers' logs, which agents write and clients read: file names, and each attempt's heading.

Each line of a log file in the output folder begins with its time in UTC and a space.
"""

import re
from typing import NamedTuple

POD_VARIABLE = "DDPJOB_AGENT_POD"
# A line of its own in an agent's output, before an attempt's first line, and again after this many lines.
ATTEMPT_LINE = "==> attempt {} <=="
ATTEMPT_EVERY_LINES = 1000

_NAME = re.compile(r"attempt-(\d{1,9})/(rank|node|agent)-(\d{1,9})\.(\d{1,9})(?:\.([a-z0-9-]+))?\.log")


def folder_of_job(name: str, uid: str) -> str:
    """Below the output folder, which several jobs may use in turn."""
    return f"logs/{name}-{uid[:8]}"


class LogFile(NamedTuple):
    attempt: int
    # "rank 3", "node 1" for a command with several workers, or "agent 1" for the rest of that node's output.
    speaker: str
    # Empty under `ddpjob run`.
    pod: str
    part: int

    @property
    def name(self) -> str:
        """Below the job's folder."""
        words = (self.speaker.replace(" ", "-"), str(self.part), self.pod, "log")
        return f"attempt-{self.attempt}/{'.'.join(filter(None, words))}"

    @classmethod
    def named(cls, name: str) -> "LogFile | None":
        if (found := _NAME.fullmatch(name)) is None:
            return None
        return cls(int(found[1]), f"{found[2]} {found[3]}", found[5] or "", int(found[4]))
