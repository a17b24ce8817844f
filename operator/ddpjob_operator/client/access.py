"""`JobAccess`, the base class of all clients: what they can do with a job that exists, wherever it runs."""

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
    """The methods that watch, change and look into an existing job. A subclass says how the job is reached."""

    _poll_seconds = 1.0

    def watch(self, name: str) -> Iterator[Job]:
        """Polls a job until it has succeeded or failed.

        Args:
            name: The job's name.

        Yields:
            The job's current state, every second or sooner, whether it has changed or not. The last value is the
            finished job.

        Raises:
            JobNotFound: There is no such job, or it is deleted meanwhile.
        """
        job = first = self.get(name)
        while not job.status.is_final:
            yield job
            time.sleep(self._poll_seconds)
            if (job := self._get_patiently(name)).uid != first.uid:
                raise JobNotFound(f"the job {name} was deleted, and another of that name has taken its place")
        yield job

    def wait(self, name: str, until: Phase | Collection[Phase] = (), timeout: float | None = None) -> Job:
        """Waits until a job has succeeded or failed, or has reached one of the given phases.

        Args:
            name: The job's name.
            until: One phase or several that also end the wait, such as `"Running"` or `"Suspended"`. A phase counts
                only once the status reflects the latest change to the spec.
            timeout: The most seconds to wait. `None` sets no limit.

        Returns:
            The job at the end of the wait. A failed job is returned like any other, so check its `status.phase`.

        Raises:
            TimeoutError: The timeout has passed. The job is left as it is.
            JobNotFound: There is no such job, or it is deleted meanwhile.
        """
        phases, started = [until] if isinstance(until, str) else until, time.monotonic()
        for job in self.watch(name):
            if job.status.is_final or (job.is_current and job.status.phase in phases):
                break
            if timeout is not None and time.monotonic() > started + timeout:
                raise TimeoutError(f"after {timeout} s the job {name} is {job.status.phase}: {job.status.message}")
        return job

    def scale(self, name: str, nodes: int) -> Job:
        """Asks a job to carry on with another number of nodes, and returns without waiting for that.

        The job stops between two steps, and resumes at the new size.

        Args:
            name: The job's name.
            nodes: The new number of nodes. If the job's `minNodes` is higher, it is lowered to this number.

        Returns:
            The job with its changed spec.

        Raises:
            JobNotFound: There is no such job.
            InvalidJob: The job cannot have that number of nodes.
            Error: The job has already succeeded or failed.
        """
        fewest = self._unfinished(name).spec.min_nodes
        return self._change(name, {"nodes": nodes, **({"minNodes": nodes} if fewest and fewest > nodes > 0 else {})})

    def suspend(self, name: str) -> Job:
        """Asks a job to stop between two steps, save its state and free its nodes.

        The call returns at once. To wait until the job has stopped, call `wait(name, "Suspended")`.

        Args:
            name: The job's name.

        Returns:
            The job with its changed spec.

        Raises:
            JobNotFound: There is no such job.
            Error: The job has already succeeded or failed.
        """
        self._unfinished(name)
        return self._change(name, {"suspend": True})

    def resume(self, name: str) -> Job:
        """Lets a suspended job carry on from what it has saved, and returns without waiting for its start.

        Args:
            name: The job's name.

        Returns:
            The job with its changed spec.

        Raises:
            JobNotFound: There is no such job.
            Error: The job has already succeeded or failed. Use `retry` for such a job.
        """
        self._unfinished(name)
        return self._change(name, {"suspend": False})

    def output(self, name: str) -> Output:
        """Opens a job's output folder, to read its files without copying them, while the job runs or afterwards.

        On a cluster, this starts a pod that reads the volume or the bucket. Use the result in a `with` block, whose end
        deletes that pod.

        Args:
            name: The job's name.

        Returns:
            The open folder. Its `files(folder)` lists files, `read(name)` returns a file's bytes, and `chunks(name,
            start)` yields them in pieces.

        Raises:
            JobNotFound: There is no such job.
            Error: The job has neither a volume nor a bucket, or the pod that reads them does not start.
        """
        return self._opener(self.get(name))()

    def checkpoints(self, name: str) -> builtins.list[StoredCheckpoint]:
        """Lists the checkpoints in a job's output folder.

        Args:
            name: The job's name.

        Returns:
            The checkpoints from newest to oldest, and then those that the script has saved under a name. Each has a
            `step`, `attempt`, `name`, `path`, `size`, `time` and `state`.

        Raises:
            JobNotFound: There is no such job.
            Error: The output folder cannot be read.
        """
        with self.output(name) as output:
            return checkpoints_in(output)

    def download(
        self, name: str, path: str | os.PathLike[str] | None = None, **options: Unpack[DownloadOptions]
    ) -> Path:
        """Copies a job's output folder to this machine.

        By default the copy has the job's files, its newest checkpoint and its named checkpoints. `ddpjob.load_weights`
        can open the copy, and `ddpjob run` can resume from it.

        Args:
            name: The job's name.
            path: The folder to copy into. By default, a folder with the job's name in the current directory.
            **options: Which files and checkpoints to copy. `DownloadOptions` describes each.

        Returns:
            The folder that holds the copy.

        Raises:
            JobNotFound: There is no such job.
            Error: Nothing matches the options, a file cannot be read or written, or `path` holds a checkpoint that
                would be loaded in place of the downloaded one.
        """
        return download(self._opener(self.get(name)), path or name, **options)

    def stacks(self, name: str) -> builtins.list[stacks.StackGroup]:
        """Takes the stack of each rank's main thread, to show where a running job is busy or stuck.

        Args:
            name: The job's name.

        Returns:
            Groups of ranks with equal stacks, each with `ranks`, `state`, `frames` and `stands_out`. The group that is
            likeliest to hold the others up comes first.

        Raises:
            JobNotFound: There is no such job.
            Error: The job has no workers just now, or its only node does not answer.
        """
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
        """Runs `torch.profiler` over a job's next steps, and copies each profiled rank's trace to this machine.

        Args:
            name: The job's name.
            steps: How many steps to profile.
            ranks: The ranks to profile, 32 at most. By default, the first 16 and those in `status.stragglers`, which
                are steadily slower than the others.
            path: The folder for the traces. By default, a new folder in the current directory.
            timeout: The most seconds to wait for those steps.

        Returns:
            The profile. Its `finding` says in a sentence what holds the job back, and `operations` lists those that
            took longest. Each of its `ranks` has a `trace` file, and the shares of its time that it waited for data
            (`data_share`) and for other ranks (`peers_share`).

        Raises:
            JobNotFound: There is no such job.
            Error: The job has no workers just now, `steps` or `ranks` is out of range, or the timeout has passed.
        """
        return profiles.take(self._agents(name), steps, ranks, path, timeout)

    def save(self, name: str, timeout: float = 600) -> CheckpointRecord:
        """Asks a running job for a checkpoint after its current step, and waits until that is stored.

        Args:
            name: The job's name.
            timeout: The most seconds to wait for the checkpoint.

        Returns:
            The checkpoint's `step` and `path`.

        Raises:
            JobNotFound: There is no such job.
            Error: The job has no workers just now, or ddpjob does not hold the script's state. Also if the job stops,
                or the timeout passes, before the checkpoint is stored.
        """
        return saving.save(self.watch(name), self._agents_of, timeout)

    def debug(self, name: str, rank: int | None = None) -> Debugger:
        """Attaches to the pdb of a rank that waits at a `breakpoint()`.

        Use the result in a `with` block. If the block ends before you have sent `continue`, the rank keeps waiting, and
        you can attach again.

        Args:
            name: The job's name.
            rank: The rank to attach to. By default, the lowest one that waits.

        Returns:
            The debugger. Its `greeting` says where the rank has stopped, and `run(line)` gives pdb one line and returns
            the answer.

        Raises:
            JobNotFound: There is no such job.
            Error: The job has no such rank, or the rank is not at a breakpoint.
        """
        return Debugger(self._agents(name), rank)

    def exec(self, name: str, command: Sequence[str], rank: int = 0) -> subprocess.CompletedProcess[bytes]:
        """Runs a command in a rank's pod and working directory, and waits for its end.

        Args:
            name: The job's name.
            command: The program and its arguments, such as `["nvidia-smi", "-L"]`. It gets no input.
            rank: The rank beside which the command runs.

        Returns:
            The command's `returncode`, and its `stdout` and `stderr` as bytes. A code other than 0 raises nothing.

        Raises:
            JobNotFound: There is no such job.
            Error: `command` is empty or a single string, or the job has no such rank just now.
        """
        if isinstance(command, str) or not command:
            raise Error(f"the command is {command!r}. Give a list of words, such as ['nvidia-smi', '-L']")
        job = self.get(name)
        return self._run_beside(job, member_of(job, rank).pod, rank, command)

    @abc.abstractmethod
    def get(self, name: str) -> Job:
        """Returns the job as it is now. Raises JobNotFound if there is none of that name."""

    @abc.abstractmethod
    def list(self, *, all_namespaces: bool = False) -> builtins.list[Job]:
        """Returns the jobs that this client can see."""

    @abc.abstractmethod
    def delete(self, name: str) -> None:
        """Deletes a job. One that still runs saves first. Its output folder stays."""

    @abc.abstractmethod
    def close(self) -> None:
        """Frees what the client holds. The end of a `with` block calls this."""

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
