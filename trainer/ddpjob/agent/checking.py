"""Runs a node check when the operator orders one: a matrix product and an all-reduce, which expose a faulty machine.

The check must use the GPUs, which neither the agent nor the warm process may touch. So it runs in new processes, one
for each GPU. `ddpjob/node_check.py` is their program.
"""

import contextlib
import dataclasses
import socket
import subprocess
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from ddpjob.agent.spawn import processes
from ddpjob.wire import protocol
from ddpjob.wire.protocol import AgentConfig, Check, CheckResult

# With the import of torch, and the wait for the other node.
_CHECK_SECONDS = 180
_KILL_SECONDS = 5


class _Part(NamedTuple):
    process: "subprocess.Popen[bytes]"
    file: Path


class Checker:
    def __init__(
        self,
        config: AgentConfig,
        environment: Mapping[str, str],
        scratch_dir: Path,
        reserve_port: Callable[[], socket.socket],
    ) -> None:
        self.result: CheckResult | None = None
        self._gpus = config.gpus_per_node
        self._environment = environment
        self._scratch_dir = scratch_dir
        self._reserve_port = reserve_port
        # Elsewhere the image need not have torch.
        self._reservation = reserve_port() if config.uses_torchrun else None
        self._check: Check | None = None
        self._parts: list[_Part] = []
        self._deadline = 0.0

    @property
    def port(self) -> int | None:
        return None if self._reservation is None else int(self._reservation.getsockname()[1])

    def follow(self, check: Check | None) -> None:
        if check != self._check:
            self.stop()
            self._check = check
            if check is not None:
                self._start(check)
        if check is not None and self._parts and (result := self._collect(check)) is not None:
            self.result = result
            self.stop()

    def stop(self) -> None:
        """Waits, so that the GPUs are free for the workers."""
        parts, self._parts, deadline = self._parts, [], time.monotonic() + _KILL_SECONDS
        for part in parts:
            part.process.kill()
        for part in parts:
            with contextlib.suppress(subprocess.TimeoutExpired):
                part.process.wait(max(0.0, deadline - time.monotonic()))
            part.file.unlink(missing_ok=True)

    def _start(self, check: Check) -> None:
        if self._reservation is not None:
            used, self._reservation = self._reservation, self._reserve_port()
            used.close()
        self._deadline = time.monotonic() + _CHECK_SECONDS
        for index in range(max(1, self._gpus)):
            file = self._scratch_dir / f"check-{check.number}-{index}.json"
            arguments = [protocol.encode(check), str(file), str(index), str(self._gpus)]
            command = [*processes.python_command("ddpjob.node_check"), *arguments]
            self._parts.append(_Part(subprocess.Popen(command, env=self._environment, stdin=subprocess.DEVNULL), file))

    def _collect(self, check: Check) -> CheckResult | None:
        """The worst of the devices' results. A broken device ends the check, since the others would wait for it."""
        results = [self._result_of(check, part) for part in self._parts]
        known = [result for result in results if result is not None]
        if broken := next((result for result in known if result.problem), None):
            return broken
        if len(known) < len(results):
            return None
        return CheckResult(
            check.number,
            product_seconds=max(result.product_seconds or 0 for result in known),
            all_reduce_seconds=max(result.all_reduce_seconds or 0 for result in known) or None,
            link_problem=next((result.link_problem for result in known if result.link_problem), None),
        )

    def _result_of(self, check: Check, part: _Part) -> CheckResult | None:
        code = part.process.poll()
        if code is None and time.monotonic() < self._deadline:
            return None
        ending = f"did not end within {_CHECK_SECONDS} s" if code is None else f"ended with code {code}"
        if not part.file.exists():
            return CheckResult(check.number, problem=f"its matrix product {ending}")
        result = protocol.decode(CheckResult, part.file.read_text())
        is_whole = check.size == 1 or result.problem or result.link_problem or result.all_reduce_seconds
        return result if is_whole else dataclasses.replace(result, link_problem=ending)
