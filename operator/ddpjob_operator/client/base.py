"""How `Client` and `LocalClient` start a job. `access.py` has what they do with one that exists."""

import abc
import builtins
import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, cast

from typing_extensions import Unpack

from ddpjob_operator.client import function, retrying
from ddpjob_operator.client.access import JobAccess
from ddpjob_operator.client.job import Job, JobFailed, Result
from ddpjob_operator.client.log_lines import LogLine
from ddpjob_operator.client.request import JobOptions, Request, program_of, request_for, stem_of
from ddpjob_operator.errors import Error


class BaseClient(JobAccess):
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
    def create(self, request: Request) -> Job:
        """What `submit` and `fit` end in."""

    @abc.abstractmethod
    def _create_retry(self, old: Job, request: Request) -> Job: ...

    @abc.abstractmethod
    def _history(self, job: Job) -> builtins.list[dict[str, float]]: ...

    @abc.abstractmethod
    def _importable_folder(self, options: JobOptions) -> Path | None: ...
