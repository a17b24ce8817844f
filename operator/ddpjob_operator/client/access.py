"""What every client can do with a job that exists, wherever it runs."""

import abc
import builtins
import functools
import os
import subprocess
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from typing_extensions import Self, Unpack

from ddpjob_operator.client.checkpoints import StoredCheckpoint, checkpoints_in
from ddpjob_operator.client.downloading import DownloadOptions, download
from ddpjob_operator.client.inside import profiles, saving, stacks
from ddpjob_operator.client.inside.debugger import Debugger
from ddpjob_operator.client.inside.visiting import Agents, Stream, member_of
from ddpjob_operator.client.job import Job
from ddpjob_operator.client.outputs import Output
from ddpjob_operator.errors import Error, JobNotFound
from ddpjob_operator.spec.status import CheckpointRecord, Phase


class JobAccess(abc.ABC):
    _poll_seconds = 1.0

    def watch(self, name: str) -> Iterator[Job]:
        """The job, every second or sooner, until it has succeeded or failed."""
        job = first = self.get(name)
        while not job.status.is_final:
            yield job
            time.sleep(self._poll_seconds)
            if (job := self._get_patiently(name)).uid != first.uid:
                raise JobNotFound(f"the job {name} was deleted, and another of that name has taken its place")
        yield job

    def wait(self, name: str, until: Phase | Collection[Phase] = (), timeout: float | None = None) -> Job:
        """Returns once the job is in a phase of `until`, or has succeeded or failed. Raises TimeoutError."""
        phases, started = [until] if isinstance(until, str) else until, time.monotonic()
        for job in self.watch(name):
            if job.status.is_final or (job.is_current and job.status.phase in phases):
                break
            if timeout is not None and time.monotonic() > started + timeout:
                raise TimeoutError(f"after {timeout} s the job {name} is {job.status.phase}: {job.status.message}")
        return job

    def scale(self, name: str, nodes: int) -> Job:
        """Stops between two steps, and carries on with that many nodes. Lowers minNodes if it must."""
        fewest = self._unfinished(name).spec.min_nodes
        return self._change(name, {"nodes": nodes, **({"minNodes": nodes} if fewest and fewest > nodes > 0 else {})})

    def suspend(self, name: str) -> Job:
        """Stops between two steps, saves, and frees the nodes."""
        self._unfinished(name)
        return self._change(name, {"suspend": True})

    def resume(self, name: str) -> Job:
        self._unfinished(name)
        return self._change(name, {"suspend": False})

    def output(self, name: str) -> Output:
        """Lists and reads the job's files, while it runs or afterwards. Use it in a `with` block."""
        return self._opener(self.get(name))()

    def checkpoints(self, name: str) -> builtins.list[StoredCheckpoint]:
        """Newest first, and then the named ones."""
        with self.output(name) as output:
            return checkpoints_in(output)

    def download(
        self, name: str, path: str | os.PathLike[str] | None = None, **options: Unpack[DownloadOptions]
    ) -> Path:
        """Copies the job's files, its newest checkpoint and its named ones to the folder `path`, by default ./name."""
        return download(self._opener(self.get(name)), path or name, **options)

    def stacks(self, name: str) -> builtins.list[stacks.StackGroup]:
        """Where each rank's main thread is now. Ranks with equal stacks are one group, and the oddest comes first."""
        return stacks.take(self._agents(name))

    def profile(
        self,
        name: str,
        steps: int = 5,
        *,
        ranks: Sequence[int] = (),
        path: str | os.PathLike[str] | None = None,
        timeout: float = 600,
    ) -> profiles.Profile:
        """Runs torch.profiler over the job's next `steps` steps, and writes each rank's trace into the folder `path`.

        By default that is a new folder here, and the `ranks` are the first 16 and the stragglers.
        """
        return profiles.take(self._agents(name), steps, ranks, path, timeout)

    def save(self, name: str, timeout: float = 600) -> CheckpointRecord:
        """Has the job commit a checkpoint after its current step, and returns once that is stored."""
        return saving.save(self.watch(name), self._agents_of, timeout)

    def debug(self, name: str, rank: int | None = None) -> Debugger:
        """Attaches to a rank that waits at a `breakpoint()`, by default the lowest. Use it in a `with` block."""
        return Debugger(self._agents(name), rank)

    def exec(self, name: str, command: Sequence[str], rank: int = 0) -> subprocess.CompletedProcess[bytes]:
        """Runs `command` beside that rank, in its pod and its working directory, and collects the output."""
        if isinstance(command, str) or not command:
            raise Error(f"the command is {command!r}. Give a list of words, such as ['nvidia-smi', '-L']")
        job = self.get(name)
        return self._run_beside(job, member_of(job, rank).pod, rank, command)

    @abc.abstractmethod
    def get(self, name: str) -> Job:
        """Raises JobNotFound."""

    @abc.abstractmethod
    def list(self, *, all_namespaces: bool = False) -> builtins.list[Job]: ...

    @abc.abstractmethod
    def delete(self, name: str) -> None:
        """A job that still runs saves first. Its output folder stays."""

    @abc.abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abc.abstractmethod
    def _change(self, name: str, fields: dict[str, Any]) -> Job: ...

    @abc.abstractmethod
    def _opener(self, job: Job) -> Callable[[], Output]:
        """It outlives the job and this client, and can be pickled, since a `Result` keeps it."""

    @abc.abstractmethod
    def _visit(self, job: Job, pod: str) -> Stream:
        """A connection to that node's agent."""

    @abc.abstractmethod
    def _run_beside(
        self, job: Job, pod: str, rank: int, command: Sequence[str]
    ) -> subprocess.CompletedProcess[bytes]: ...

    def _agents(self, name: str) -> Agents:
        return self._agents_of(self.get(name))

    def _agents_of(self, job: Job) -> Agents:
        return Agents(job, functools.partial(self._visit, job))

    def _get_patiently(self, name: str) -> Job:
        return self.get(name)

    def _unfinished(self, name: str) -> Job:
        if (job := self.get(name)).status.is_final:
            raise Error(f"the job {name} has {job.status.phase.lower()}, and cannot change any more. Submit a new one")
        return job
