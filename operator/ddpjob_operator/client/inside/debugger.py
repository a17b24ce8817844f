"""Talks to the pdb of a rank that waits at a breakpoint: sends it one line at a time, and returns its answers."""

import contextlib
from collections.abc import Iterator

from typing_extensions import Self

from ddpjob.wire.visits import AWAITS_LINE, Question
from ddpjob_operator.client.inside.visiting import Agents, member_of
from ddpjob_operator.errors import Error


class Debugger:
    """If it is closed before `continue`, the rank waits for the next one."""

    def __init__(self, agents: Agents, rank: int | None) -> None:
        job = agents.job
        member_of(job, rank or 0)
        if rank is None and not job.status.breakpoints:
            raise Error(
                f"no rank of {job.name} is at a breakpoint. Put breakpoint() into the script, where it should stop"
            )
        self.rank = rank if rank is not None else (job.status.breakpoints or [])[0].rank
        # None once the rank has left the debugger.
        self.prompt: str | None = None
        with contextlib.ExitStack() as undo:
            _, self._stream = undo.enter_context(
                agents.visit(member_of(job, self.rank).pod, Question("debug", (self.rank,)))
            )
            self._stream.set_timeout(None)  # a command may take any time
            # Where the rank has stopped.
            self.greeting = self._read_answer()
            self.close = undo.pop_all().close

    def run(self, line: str) -> str:
        """Gives pdb one line, and returns what it prints."""
        if self.prompt is None:
            raise Error(f"rank {self.rank} has left the debugger")
        if "\n" in line:
            raise Error("pdb takes one line at a time")
        with contextlib.suppress(OSError):  # the rank has ended, which the answer shows
            self._stream.file.write(f"{line}\n".encode(errors="replace"))
            self._stream.file.flush()
        return self._read_answer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _read_answer(self) -> str:
        data = b"".join(self._pieces())
        text, self.prompt = data.decode(errors="replace"), None
        if data.endswith(AWAITS_LINE):
            text, newline, self.prompt = text[:-1].rpartition("\n")
            text += newline
        return text

    def _pieces(self) -> Iterator[bytes]:
        with contextlib.suppress(OSError):
            while piece := self._stream.file.read1(2**16):
                yield piece
                if piece.endswith(AWAITS_LINE):
                    return
