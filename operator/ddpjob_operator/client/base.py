"""The methods that `Client` and `LocalClient` share."""

import abc
import builtins
import contextlib
import os
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, cast

from typing_extensions import Self, Unpack

from ddpjob_operator.client import function, retrying
from ddpjob_operator.client.checkpoints import StoredCheckpoint, checkpoints_in
from ddpjob_operator.client.downloading import DownloadOptions, download
from ddpjob_operator.client.job import Job, JobFailed, Result
from ddpjob_operator.client.log_lines import LogLine
from ddpjob_operator.client.outputs import Output
from ddpjob_operator.client.request import JobOptions, Request, program_of, request_for, stem_of
from ddpjob_operator.errors import Error, JobNotFound
from ddpjob_operator.spec.status import Phase


class BaseClient(abc.ABC):
    _poll_seconds = 1.0

    def submit(
        self,
        script: str | os.PathLike[str] | None = None,
        args: Sequence[str] = (),
        *,
        module: str | None = None,
        **options: Unpack[JobOptions],
    ) -> Job:
        """Starts a script or a module, and returns at once. A cluster is sent the current directory, or `code`."""
        program = program_of(script, module, args)
        options["code"] = options.get("code") or "."
        return self.create(request_for(program, stem_of(program), options, {}))

    def fit(
        self, train: Callable[..., object], config: Any = None, *, quiet: bool = False, **options: Unpack[JobOptions]
    ) -> Result:
        """Runs `train(config)`, or `train()`, on every worker, prints their output, and returns when they are done.

        Raises JobFailed, with the worker's traceback. An interrupt suspends the job, which saves it.
        """
        files = function.pack(train, config, self._importable_folder(options))
        request = request_for({"script": function.SCRIPT}, getattr(train, "__name__", "fit"), options, {})
        request.files = files
        name = self.create(request).name
        try:
            for news in () if quiet else self.waits(name):
                print(f"ddpjob: {news}", flush=True)
            for line in () if quiet else self.logs(name, follow=True):
                print(line, flush=True)
            job = self.wait(name)
        except KeyboardInterrupt:
            with contextlib.suppress(Error):
                self.suspend(name)
                self.wait(name, "Suspended")
                print(f"ddpjob: the job {name} is suspended. Call resume or delete with that name")
            raise
        if job.status.phase == "Failed":
            raise JobFailed(job)
        status = job.status
        return Result(
            metrics={key: float(value) for key, value in status.progress.metrics.items()} if status.progress else {},
            history=self._history(job),
            checkpoint=status.last_checkpoint.path if status.last_checkpoint else None,
            output_path=status.output_path,
            job=job,
            _opener=self._opener(job),
        )

    def retry(
        self,
        name: str,
        args: Sequence[str] | None = None,
        *,
        script: str | os.PathLike[str] | None = None,
        module: str | None = None,
        from_step: int | None = None,
        new_name: str | None = None,
        **options: Unpack[retrying.RetryOptions],
    ) -> Job:
        """Starts a new job on the output of a finished or suspended one. What is not given is the old job's.

        With `from_step` it resumes from that step's checkpoint, and sets the later ones aside.
        """
        old, given = self.get(name), cast(JobOptions, {**options, "name": new_name})
        return self._create_retry(old, retrying.request_for_retry(old, script, module, args, from_step, given))

    def watch(self, name: str) -> Iterator[Job]:
        """The job, every second or sooner, until it has succeeded or failed."""
        job = first = self.get(name)
        while not job.status.is_final:
            yield job
            time.sleep(self._poll_seconds)
            if (job := self._get_patiently(name)).uid != first.uid:
                raise JobNotFound(f"the job {name} was deleted, and another of that name has taken its place")
        yield job

    def waits(self, name: str) -> Iterator[str]:
        """Until the job has started: a line for each thing that its owner should hear of."""
        told = ["Starting", "WaitingForPods"]
        for job in self.watch(name):
            if job.namespace is not None and "created" not in told:
                told.append("created")
                ending = "" if job.is_kept else ". It has no volume, so its output ends with its pods"
                yield f"the job {name} is in the namespace {job.namespace}{ending}"
            if job.status.phase != "Pending":
                return
            if job.status.reason not in told:
                told.append(job.status.reason)
                yield f"{job.status.reason}: {job.status.message}"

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

    @abc.abstractmethod
    def get(self, name: str) -> Job:
        """Raises JobNotFound."""

    @abc.abstractmethod
    def list(self, *, all_namespaces: bool = False) -> builtins.list[Job]: ...

    @abc.abstractmethod
    def logs(
        self,
        name: str,
        *,
        follow: bool = False,
        tail: int | None = None,
        rank: int | None = None,
        attempt: int | None = None,
    ) -> Iterator[LogLine]:
        """All output, or a rank's or an attempt's, or the last `tail` lines. `follow` goes on until the job's end."""

    @abc.abstractmethod
    def delete(self, name: str) -> None:
        """A job that still runs saves first. Its output folder stays."""

    @abc.abstractmethod
    def close(self) -> None: ...

    @abc.abstractmethod
    def create(self, request: Request) -> Job:
        """What `submit` and `fit` end in."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abc.abstractmethod
    def _create_retry(self, old: Job, request: Request) -> Job: ...

    @abc.abstractmethod
    def _change(self, name: str, fields: dict[str, Any]) -> Job: ...

    @abc.abstractmethod
    def _opener(self, job: Job) -> Callable[[], Output]:
        """It outlives the job and this client, and can be pickled, since a `Result` keeps it."""

    @abc.abstractmethod
    def _history(self, job: Job) -> builtins.list[dict[str, float]]: ...

    @abc.abstractmethod
    def _importable_folder(self, options: JobOptions) -> Path | None: ...

    def _get_patiently(self, name: str) -> Job:
        return self.get(name)

    def _unfinished(self, name: str) -> Job:
        if (job := self.get(name)).status.is_final:
            raise Error(f"the job {name} has {job.status.phase.lower()}, and cannot change any more. Submit a new one")
        return job
