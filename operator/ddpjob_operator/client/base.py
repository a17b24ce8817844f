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
    """The methods that start a job, which `Client` and `LocalClient` share."""

    def submit(
        self,
        script: str | os.PathLike[str] | None = None,
        args: Sequence[str] = (),
        *,
        module: str | None = None,
        **options: Unpack[JobOptions],
    ) -> Job:
        """Starts a job that runs a script or a module on every worker, and returns without waiting for it.

        A `Client` ships the current directory to the cluster, or the folder in the option `code`. A `LocalClient` runs
        the job in that folder.

        Args:
            script: The Python file to run. On a cluster, it must be inside the folder that is shipped.
            args: The command-line arguments of the script or module, as a list of strings.
            module: A module to run in place of a script, as with `python -m`.
            **options: The job's name, size, storage and other settings. `JobOptions` describes each.

        Returns:
            The job as it was created.

        Raises:
            InvalidJob: The arguments do not make a valid job.
            Error: A job of that name exists already, the script is missing, or the folder cannot be shipped.
            TypeError: An option is unknown.
        """
        program = program_of(script, module, args)
        options["code"] = options.get("code") or "."
        return self.create(request_for(program, stem_of(program), options, {}))

    def fit(
        self, train: Callable[..., object], config: Any = None, *, quiet: bool = False, **options: Unpack[JobOptions]
    ) -> Result:
        """Runs a function on every worker of a new job, prints the workers' output, and waits for the job's end.

        The function is pickled together with its config, the globals that it uses, and the modules that it uses from
        the current directory. Workers import the modules in the folder `code` themselves. Installed packages are not
        sent, so the job's image must have them. It must also have the caller's minor version of Python.

        A `KeyboardInterrupt` suspends the job, which saves its state, and is then raised again.

        Args:
            train: The function to run. It takes the config as its only argument, or takes no argument.
            config: The value to pass to `train`. With `None`, a function that needs an argument gets an empty dict.
            quiet: Do not print the workers' output, or the reasons why the job waits to start.
            **options: The job's name, size, storage and other settings. `JobOptions` describes each.

        Returns:
            The job's metrics, and the places of its output and its last checkpoint.

        Raises:
            JobFailed: The job has failed. The exception holds the worker's traceback.
            InvalidJob: The options do not make a valid job.
            Error: The function cannot be pickled, is too large to send, or takes other arguments than a config.
            TypeError: An option is unknown.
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
        """Starts a new job on the output folder of one that has failed, succeeded or been suspended.

        The new job resumes from the newest checkpoint in that folder. It takes the old job's code, arguments and
        settings, except for those that you give here.

        Args:
            name: The old job's name.
            args: Command-line arguments that replace all the old ones. `None` keeps them, and `[]` removes them.
            script: A script to run in place of the old job's program.
            module: A module to run in place of the old job's program.
            from_step: Resume from the checkpoint of this step. The job then sets the later checkpoints aside: they stay
                in storage, but no job resumes from them.
            new_name: The new job's name. By default, the old name with `-retry` and a random suffix.
            **options: The settings to change. `RetryOptions` describes each.

        Returns:
            The new job as it was created.

        Raises:
            JobNotFound: There is no job called `name`.
            InvalidJob: The changes do not make a valid job.
            Error: The old job has not stopped, or has neither a volume nor a bucket, or the options name another output
                folder.
            TypeError: An option is unknown.
        """
        old, given = self.get(name), cast(JobOptions, {**options, "name": new_name})
        return self._create_retry(old, retrying.request_for_retry(old, script, module, args, from_step, given))

    def waits(self, name: str) -> Iterator[str]:
        """Tells why a job has not started yet, until it leaves the phase `Pending`.

        Args:
            name: The job's name.

        Yields:
            Lines to show to the user. On a cluster, the first names the job's namespace. Then comes one for each new
            reason to wait, such as a queue. The reasons of an ordinary start are left out.

        Raises:
            JobNotFound: There is no such job, or it is deleted meanwhile.
        """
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
        """Reads what the job has printed. Each client describes the arguments, and where it finds the lines."""

    @abc.abstractmethod
    def create(self, request: Request) -> Job:
        """Creates the job that `request` describes. `submit` and `fit` build a request, and then call this."""

    @abc.abstractmethod
    def _create_retry(self, old: Job, request: Request) -> Job: ...

    @abc.abstractmethod
    def _history(self, job: Job) -> builtins.list[dict[str, float]]: ...

    @abc.abstractmethod
    def _importable_folder(self, options: JobOptions) -> Path | None: ...
