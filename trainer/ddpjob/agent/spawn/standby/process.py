"""The standby process. It runs the imports at the top of the script once, and then forks the workers of every attempt.

A worker still runs the whole script from its first line, but finds those modules already loaded.
"""

import contextlib
import importlib
import os
import socket
import sys
import time
import traceback
import warnings

from ddpjob.agent.spawn import processes, script
from ddpjob.agent.spawn.orders import Fork, Prepared, Refused, Started
from ddpjob.agent.spawn.standby import ahead, leading, residue, variables
from ddpjob.agent.spawn.standby.record import Record, stamp_of
from ddpjob.agent.spawn.standby.trial import Trials, Verdict
from ddpjob.wire.channel import Channel


def serve(request: Fork, connection: int, output_dir: str) -> tuple[Fork, Record]:
    """Returns only in a worker. It must never end as an interpreter does, since `atexit` handlers are the workers'."""
    try:
        os.setsid()
        standby = _Standby(request.arguments, Channel(socket.socket(fileno=connection)), output_dir)
        while request.becomes == "standby":
            processes.set_name(request.name)
            standby.prepare(request.environment)
            request = standby.fork_on_request()
        return request, standby.record
    except (EOFError, ConnectionError):
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


class _Standby:
    def __init__(self, program: list[str], channel: Channel, output_dir: str) -> None:
        self.record = Record()
        self._program = program
        self._channel = channel
        self._output_dir = output_dir
        self._node_environment = dict(os.environ)
        script.set_scene(*program)

    def prepare(self, environment: dict[str, str]) -> None:
        """`environment` is a worker's, or empty for the standby that all ranks share."""
        record, before = self.record, residue.private_bytes()
        taken = {*record.set_by_script, *record.set_by_imports}
        os.environ.update(
            {name: environment[name] for name in environment.keys() - taken if variables.is_of_rank(name)}
        )
        plan = self._plan()
        left, note, verdict = plan.statements[len(record.statements) :], None, Verdict(None)
        if plan.obstacle and any(each.is_worth_a_standby for each in plan.later):
            note = f"each attempt repeats the imports after {plan.obstacle}. Put them first, and a restart skips them"
        if not environment and not any(each.is_worth_a_standby for each in left):
            self._channel.send(Prepared(is_of_use=False, note=note))
            os._exit(0)
        with contextlib.suppress(ImportError):
            importlib.import_module("numpy.random")  # a draw shows only in a generator that was there before
        trials = Trials(record, self._output_dir, self._channel.socket, has_rank=bool(environment))
        for statement in left:
            if (verdict := trials.run(statement)).harm is not None:
                note = f"each attempt repeats the imports from {statement} on, since that one {verdict.harm}"
                break
            record.statements.append(statement)
        if verdict.harm is None:
            for statement in ahead.statements():
                trials.run(statement, must_be_quiet=True)
        # Installing or removing a package changes its folder.
        paths = [*record.files_read, *filter(leading.is_installed, sys.path)]
        record.files_read = {path: record.files_read.get(path) or stamp_of(path) for path in paths}
        size = max(0, residue.private_bytes() - before)
        self._channel.send(Prepared(True, None if verdict.needs_rank else note, verdict.needs_rank, size))

    def fork_on_request(self) -> Fork:
        """Returns only in a fork, which is a worker or one rank's standby."""
        while True:
            request, files = self._channel.receive()
            assert isinstance(request, Fork)
            importlib.invalidate_caches()
            if reason := self.record.why_stale(self._plan().statements, request.environment):
                self._channel.send(Refused(reason))
            elif self._fork_for_warm_process(permit=files[-1]):
                self._take_over(request, files[:-1])
                return request
            for file in files:
                os.close(file)

    def _plan(self) -> leading.Plan:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the worker's own compiler gives them
            return leading.plan_for(*self._program[:2])

    def _fork_for_warm_process(self, permit: int) -> bool:
        """Forks twice, so that the warm process adopts the new one, and hears of its exit. True in the new one."""
        if go_between := os.fork():
            os.waitpid(go_between, 0)
            return False
        parent = os.getpid()
        if os.fork():
            os._exit(0)
        os.setsid()
        self._channel.send(Started(os.getpid()))
        if not os.read(permit, 1):  # the warm process has not waited for us, and has forked another
            os._exit(0)
        os.close(permit)
        while os.getppid() == parent:  # or the signal for a parent's death would come at once
            time.sleep(0.001)
        return True

    def _take_over(self, request: Fork, files: list[int]) -> None:
        self._channel.close()
        if request.becomes == "standby":
            self._channel = Channel(socket.socket(fileno=files[0]))
            return
        for descriptor, file in enumerate(files, start=1):
            os.dup2(file, descriptor)
            os.close(file)
        for name in os.environ.keys() - self._node_environment.keys():
            del os.environ[name]
        os.environ.update(self._node_environment)
