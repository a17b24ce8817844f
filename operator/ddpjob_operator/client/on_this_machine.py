"""`LocalClient`, which starts and manages jobs on this machine.

Each job's event loop runs on a thread of its own, so the client also works in a notebook, which has a loop already.
"""

import asyncio
import builtins
import collections
import contextlib
import functools
import itertools
import os
import subprocess
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from ddpjob_operator.client import history
from ddpjob_operator.client.base import BaseClient
from ddpjob_operator.client.inside import routes
from ddpjob_operator.client.inside.visiting import Stream
from ddpjob_operator.client.job import Job
from ddpjob_operator.client.log_lines import LogLine, lines_of
from ddpjob_operator.client.outputs import Output, output_at
from ddpjob_operator.client.request import JobOptions, Request
from ddpjob_operator.errors import Error, JobNotFound
from ddpjob_operator.lifecycle.situation import Event
from ddpjob_operator.local import claims, machine
from ddpjob_operator.local.runner import LocalJob
from ddpjob_operator.spec.manifest import parse_spec

_LINES_KEPT = 100_000


class LocalClient(BaseClient):
    """Starts and manages jobs on this machine, with the same methods as `Client` and no cluster.

    Each node of a job is a group of local processes. The client knows only the jobs that it has started. They save and
    end when it is closed, when its `with` block ends, or when this process exits. It needs Linux, and works in a
    notebook too.
    """

    _poll_seconds = 0.1

    def __init__(self, runs_dir: str | os.PathLike[str] = "ddpjob-runs") -> None:
        """Makes a client that has no jobs yet.

        Args:
            runs_dir: The folder under which a job gets a new output folder, unless it is given an `output_path`.
        """
        self._runs_dir = Path(runs_dir).expanduser().absolute()
        self._jobs: dict[str, _Running] = {}

    def get(self, name: str) -> Job:
        """Looks up one of this client's jobs.

        Args:
            name: The job's name.

        Returns:
            The job as it is now.

        Raises:
            JobNotFound: This client has no such job.
        """
        return self._find(name).job()

    def list(self, *, all_namespaces: bool = False) -> builtins.list[Job]:
        """Lists the jobs that this client has started and not deleted.

        Args:
            all_namespaces: Has no effect. It is accepted so that code for a `Client` runs unchanged.

        Returns:
            Each job as it is now, sorted by name.
        """
        return [self._jobs[name].job() for name in sorted(self._jobs)]

    def logs(
        self,
        name: str,
        *,
        follow: bool = False,
        tail: int | None = None,
        rank: int | None = None,
        attempt: int | None = None,
    ) -> Iterator[LogLine]:
        """Reads what a job has printed. The client keeps the last 100,000 lines of each job in memory.

        Args:
            name: The job's name.
            follow: After the past lines, keep yielding new ones until the job has finished or is deleted.
            tail: Of the past lines that match, take only this many from the end.
            rank: Take only the lines of this rank.
            attempt: Take only the lines of this attempt. An attempt is one start of the job's workers, and the first
                has the number 1.

        Returns:
            An iterator over the lines.

        Raises:
            JobNotFound: This client has no such job.
        """
        return self._find(name).lines(follow, tail, rank, attempt)

    def delete(self, name: str) -> None:
        """Ends a job, waits until its processes are gone, and forgets it.

        A job that still runs saves first. Its output folder stays.

        Args:
            name: The job's name.

        Raises:
            JobNotFound: This client has no such job.
        """
        self._find(name).end()
        del self._jobs[name]

    def close(self) -> None:
        """Deletes all of this client's jobs, as the end of a `with` block does. Those that still run save first."""
        for name in [*self._jobs]:
            self.delete(name)

    def create(self, request: Request) -> Job:
        """Locks a job's output folder and starts the job. Most callers want `submit` or `fit`, which call this.

        Args:
            request: The job's metadata, spec, options and extra files.

        Returns:
            The job as it was created.

        Raises:
            InvalidJob: The job is not valid.
            Error: A job of that name exists already, another job uses the output folder, or this machine lacks the
                script, torch or enough GPUs.
        """
        if request.name in self._jobs:
            raise Error(f"the job {request.name} exists already. Delete it, or choose another name")
        checkpoint = parse_spec(request.spec).checkpoint
        chosen = request.options.get("output_path") or checkpoint.output_uri or checkpoint.path
        output = claims.Output.at(chosen or claims.new_output(self._runs_dir, request.name))
        output_dir = output.folder
        folder = Path(request.options.get("code") or ".").expanduser().resolve()
        with contextlib.ExitStack() as undo:
            if request.files:
                request.spec["script"] = str(output_dir / request.spec["script"])
            else:
                machine.check(parse_spec(request.spec), folder)
            lock = undo.enter_context(claims.claim_output(output))
            for name, content in request.files.items():
                (output_dir / name).parent.mkdir(parents=True, exist_ok=True)
                (output_dir / name).write_bytes(content)
            machine.check(parse_spec(request.spec), folder)
            self._jobs[request.name] = _Running(request, folder, output, lock)
            undo.pop_all()
        return self.get(request.name)

    def _create_retry(self, old: Job, request: Request) -> Job:
        earlier = self._find(old.name)
        earlier.wait_for_its_output()
        request.options["code"] = request.options.get("code") or earlier.local.folder
        request.options["output_path"] = old.status.output_path
        return self.create(request)

    def _change(self, name: str, fields: dict[str, Any]) -> Job:
        self._find(name).local.change(fields)
        return self.get(name)

    def _opener(self, job: Job) -> Callable[[], Output]:
        return functools.partial(output_at, job.status.output_path)

    def _visit(self, job: Job, pod: str) -> Stream:
        return routes.visit_here(self._find(job.name).local.sockets, pod)

    def _run_beside(self, job: Job, pod: str, rank: int, command: Sequence[str]) -> subprocess.CompletedProcess[bytes]:
        return routes.run_here(self._find(job.name).local.sockets, pod, rank, command)

    def _history(self, job: Job) -> builtins.list[dict[str, float]]:
        self._find(job.name).end()
        with contextlib.suppress(FileNotFoundError), self._opener(job)() as output:
            return history.in_lines(output.read("metrics.jsonl").splitlines())
        return []

    def _importable_folder(self, options: JobOptions) -> Path:
        return Path(options.get("code") or ".").expanduser().resolve()

    def _find(self, name: str) -> "_Running":
        if name not in self._jobs:
            raise JobNotFound(f"this client has no job {name!r}. Its jobs are: {', '.join(self._jobs) or 'none'}")
        return self._jobs[name]


class _Running:
    def __init__(self, request: Request, folder: Path, output: claims.Output, lock: IO[bytes]) -> None:
        self.local = LocalJob(request.manifest(), output, lock, "127.0.0.1", [], self._hear, self._read, folder)
        self._lines: collections.deque[LogLine] = collections.deque(maxlen=_LINES_KEPT)
        self._line_count = 0
        self._news = threading.Condition()
        self._is_over = False
        self._problem: Exception | None = None
        self._thread = threading.Thread(target=self._run, name=f"ddpjob-{request.name}", daemon=True)
        self._thread.start()

    def job(self) -> Job:
        if self._problem is not None:
            raise self._problem
        return Job.of({**self.local.manifest, "status": self.local.status.as_json()})

    def wait_for_its_output(self) -> None:
        """A job that has finished or is suspended holds its folder until its last agent is gone."""
        while self._thread.is_alive() and self.local.holds_output and self.local.status.phase != "Running":
            self._thread.join(0.05)

    def end(self) -> None:
        self.local.end()
        self._thread.join()

    def lines(self, follow: bool, tail: int | None, rank: int | None, attempt: int | None) -> Iterator[LogLine]:
        read = 0
        while True:
            with self._news:
                while follow and tail is None and read == self._line_count and not self._is_over:
                    self._news.wait()
                new = [*itertools.islice(reversed(self._lines), self._line_count - read)]
                read, is_last = self._line_count, self._is_over or not follow
            yield from reversed([line for line in new if line.is_from(rank, attempt)][:tail])
            tail = None
            if is_last:
                return

    def _run(self) -> None:
        try:
            asyncio.run(self.local.run())
        except Exception as error:
            self._problem = error
        finally:
            with self._news:
                self._is_over = True
                self._news.notify_all()

    def _read(self, pipe: IO[bytes], pod: str, index: int) -> None:
        for line in lines_of(pipe, pod, index):
            if not line.is_partial:
                self._add(line)

    def _hear(self, event: Event) -> None:
        if event.warning:
            self._add(LogLine(f"ddpjob: {event.reason}: {event.message}", "job", ""))
        for line in event.details.splitlines():
            self._add(LogLine(f"ddpjob:   {line}", "job", ""))

    def _add(self, line: LogLine) -> None:
        with self._news:
            self._lines.append(line)
            self._line_count += 1
            self._news.notify_all()
