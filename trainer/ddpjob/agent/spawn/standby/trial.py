"""Tries one import in a fork of the standby, since an import cannot be undone if it turns out to be unsafe to share.

If the import does no harm, the fork carries on as the standby. Otherwise the fork exits and its parent carries on,
with all earlier imports and no trace of this one.
"""

import contextlib
import os
import select
import signal
import socket
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NoReturn

from ddpjob.agent.spawn import imports
from ddpjob.agent.spawn.standby import variables
from ddpjob.agent.spawn.standby.leading import Statement
from ddpjob.agent.spawn.standby.record import Record
from ddpjob.agent.spawn.standby.residue import Residue
from ddpjob.agent.spawn.standby.tripwires import Tripwires
from ddpjob.errors import headline_of
from ddpjob.linux.memory import memory_file
from ddpjob.wire.channel import Channel, Message


@dataclass(frozen=True)
class Verdict(Message):
    # What the statement does that only a worker may do.
    harm: str | None
    needs_rank: bool = False


@dataclass
class Trials:
    record: Record
    output_dir: str
    # The warm process sends nothing during a trial, so this turns readable only when that is gone.
    lifeline: socket.socket
    has_rank: bool = False

    def run(self, statement: Statement, must_be_quiet: bool = False) -> Verdict:
        """Returns in the process that carries on. `must_be_quiet` is for an import that the script may never make."""
        if statement.variable is not None:
            self._set_variable(statement, statement.variable)
            return Verdict(None)
        if statement.is_loaded:
            self._execute(statement)
            return Verdict(None)
        ours, theirs = map(Channel, socket.socketpair())
        if (pid := os.fork()) == 0:
            ours.close()
            with contextlib.closing(theirs):
                self._try(statement, theirs, must_be_quiet)
            return Verdict(None)
        theirs.close()
        with contextlib.closing(ours):
            return self._await(pid, ours)

    def _set_variable(self, statement: Statement, name: str) -> None:
        record = self.record
        if statement.text.startswith("os.environ.setdefault"):
            if name in variables.FROM_TORCHRUN:  # a worker has it already
                return
            if name not in record.set_by_script and name not in record.set_by_imports:
                record.variables_read.setdefault(name, os.environ.get(name))
        record.set_by_script.add(name)
        self._execute(statement)

    def _execute(self, statement: Statement) -> None:
        """In the statement's own file and line, which a warning names."""
        code = compile("\n" * (statement.line - 1) + statement.text, statement.file, "exec", dont_inherit=True)
        exec(code, {"__name__": statement.home, "__file__": statement.file, "os": os})
        module = statement.module or ""
        held = vars(sys.modules[module]) if statement.names else {}
        self.record.given |= {(module, name): held[name] for name in statement.names if name in held}

    def _try(self, statement: Statement, parent: Channel, must_be_quiet: bool) -> None:
        def trip(harm: str, needs_rank: bool = False) -> NoReturn:
            with contextlib.suppress(OSError):
                parent.send(Verdict(harm, needs_rank))
            os._exit(0)

        record = self.record
        before = dict(record.printed), dict(record.set_by_imports), dict(record.variables_read)
        try:
            with self._recorded_output(), imports.for_forks():
                residue = Residue()
                with Tripwires(record, self.output_dir, self.has_rank, trip).around():
                    self._execute(statement)
                harm = residue.harm()
        except BaseException as error:
            trip(f"fails with {headline_of(error)}")
        if harm is not None:
            trip(harm)
        if name := record.replaced_name():
            trip(f"replaces {name}")
        if must_be_quiet and (
            residue.draws or before != (record.printed, record.set_by_imports, record.variables_read)
        ):
            trip("depends on when it runs")
        record.draws += residue.draws
        parent.send(Verdict(None))

    def _await(self, pid: int, trial: Channel) -> Verdict:
        # After a verdict the trial carries on, and may have got an order on the lifeline before we wake.
        if trial.socket not in select.select([trial.socket, self.lifeline], [], [])[0]:
            os.killpg(0, signal.SIGKILL)
        try:
            verdict = trial.receive()[0]
        except EOFError:
            verdict = Verdict("ends the process")
        assert isinstance(verdict, Verdict)
        if verdict.harm is None:
            os._exit(0)
        os.waitpid(pid, 0)
        return verdict

    @contextlib.contextmanager
    def _recorded_output(self) -> Iterator[None]:
        usual = {descriptor: os.dup(descriptor) for descriptor in self.record.printed}
        for descriptor in usual:
            os.dup2(file := memory_file("ddpjob-printed"), descriptor)
            os.close(file)
        yield
        for descriptor, file in usual.items():
            self.record.printed[descriptor] += os.pread(descriptor, os.fstat(descriptor).st_size, 0)
            os.dup2(file, descriptor)
            os.close(file)
