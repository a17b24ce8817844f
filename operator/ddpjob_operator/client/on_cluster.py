"""`Client`, which starts and manages jobs on a Kubernetes cluster."""

import builtins
import contextlib
import difflib
import functools
import os
import subprocess
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ddpjob_operator.client import history, job_logs, pod_logs, reader, reshipping, shipping
from ddpjob_operator.client.base import BaseClient
from ddpjob_operator.client.connection import Connection, patiently
from ddpjob_operator.client.fit_script import HISTORY_MARK
from ddpjob_operator.client.inside import routes
from ddpjob_operator.client.inside.visiting import Stream
from ddpjob_operator.client.job import Job
from ddpjob_operator.client.log_lines import LogLine, LogQuery
from ddpjob_operator.client.outputs import Output
from ddpjob_operator.client.request import JobOptions, Request
from ddpjob_operator.errors import Error, JobNotFound, Refused
from ddpjob_operator.spec.job import TRAINER
from ddpjob_operator.spec.kubernetes import Object, jobs_path
from ddpjob_operator.spec.metadata import SUBDOMAIN

# Enough for the longest history that a job prints.
_HISTORY_LINES = 5000


class Client(BaseClient):
    """Starts and manages jobs in one namespace of a Kubernetes cluster.

    The cluster must have the ddpjob chart installed. Jobs keep running after the client is closed. `LocalClient` has
    the same methods, and runs jobs on this machine.
    """

    def __init__(
        self,
        namespace: str | None = None,
        *,
        context: str | None = None,
        kubeconfig: str | os.PathLike[str] | None = None,
    ) -> None:
        """Finds the cluster as kubectl does. In a pod without a kubeconfig, it uses the pod's service account.

        Args:
            namespace: The namespace of the jobs. By default the context's or the pod's, and otherwise `default`.
            context: The kubeconfig's context to use. By default, its current context.
            kubeconfig: The path of the kubeconfig. By default `$KUBECONFIG`, or else `~/.kube/config`.

        Raises:
            Error: The kubeconfig is missing, unusable or lacks the context, or `namespace` is not a valid name.
        """
        self.connection = Connection(kubeconfig, context, namespace)
        """The connection through which the client sends its requests to the API server."""
        self.namespace = self.connection.namespace
        """The namespace in which the client creates and looks up jobs."""

    def get(self, name: str) -> Job:
        """Reads a job from the cluster.

        Args:
            name: The job's name.

        Returns:
            The job as it is now.

        Raises:
            JobNotFound: The namespace has no such job.
        """
        return Job.of(self._about(name, "GET"))

    def list(self, *, all_namespaces: bool = False) -> builtins.list[Job]:
        """Lists the jobs in the client's namespace, finished ones included.

        Args:
            all_namespaces: List the jobs of the whole cluster.

        Returns:
            Each job as it is now.
        """
        path = jobs_path() if all_namespaces else self.connection.jobs
        return [Job.of(item) for item in self.connection.items(path)]

    def logs(
        self,
        name: str,
        *,
        follow: bool = False,
        tail: int | None = None,
        rank: int | None = None,
        attempt: int | None = None,
    ) -> Iterator[LogLine]:
        """Reads what a job has printed, with the lines of all its pods merged in order of time.

        The lines come from the pods' logs. What those no longer have, as after the loss of a pod, comes from the copies
        in the job's output folder.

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
            JobNotFound: The namespace has no such job.
        """
        job = self.get(name)

        def is_over() -> bool:
            try:
                now = self._get_patiently(name)
            except JobNotFound:
                return True
            return now.status.is_final or now.uid != job.uid

        log = job_logs.JobLog(self.connection, job, self._opener(job), LogQuery(tail, rank, attempt))

        def lines() -> Iterator[LogLine]:
            yield from log.so_far()
            yield from log.following(is_over) if follow else ()

        return lines()

    def delete(self, name: str) -> None:
        """Deletes a job with its pods, and returns without waiting for the pods to end.

        A job that still runs saves first. Its output folder stays on the volume or in the bucket.

        Args:
            name: The job's name.

        Raises:
            JobNotFound: The namespace has no such job.
        """
        self._about(name, "DELETE", {"propagationPolicy": "Background"})

    def close(self) -> None:
        """Closes the connection to the cluster, as the end of a `with` block does. The jobs keep running."""
        self.connection.close()

    def create(self, request: Request) -> Job:
        """Ships a job's code and creates its DDPJob. Most callers want `submit` or `fit`, which call this.

        Args:
            request: The job's metadata, spec, options and extra files.

        Returns:
            The job as it was created.

        Raises:
            InvalidJob: The job is not valid.
            Error: A job of that name exists already, or the code cannot be shipped.
        """
        shipping.add_default_claim(self.connection, request)
        return Job.of(shipping.send(self.connection, shipping.prepare(request)))

    def _create_retry(self, old: Job, request: Request) -> Job:
        return Job.of(shipping.send(self.connection, reshipping.prepare(self.connection, old, request)))

    def _change(self, name: str, fields: dict[str, Any]) -> Job:
        return Job.of(self._about(name, "PATCH", {"spec": fields}))

    def _opener(self, job: Job) -> Callable[[], Output]:
        return functools.partial(reader.open_output, self.connection.reopener(), job)

    def _visit(self, job: Job, pod: str) -> Stream:
        return routes.visit_pod(self.connection, pod)

    def _run_beside(self, job: Job, pod: str, rank: int, command: Sequence[str]) -> subprocess.CompletedProcess[bytes]:
        words = routes.command_in_pod(rank, command)
        with self.connection.execute(f"{self.connection.core}/pods/{pod}", TRAINER, words, has_input=False) as stream:
            return subprocess.CompletedProcess(command, *stream.wait_for_end())

    def _history(self, job: Job) -> builtins.list[dict[str, float]]:
        try:
            for lines in pod_logs.last_lines(self.connection, job, _HISTORY_LINES) if job.status.progress else ():
                if any(line.startswith(HISTORY_MARK) for line in lines):
                    return history.in_log(lines)
            problem = "no pod's log has it"
        except Error as error:
            problem = str(error)
        if job.status.progress and job.status.progress.metrics:
            with contextlib.suppress(Error, FileNotFoundError), self._opener(job)() as output:
                return history.in_lines(output.read("metrics.jsonl").splitlines())
            print(f"ddpjob: warning: the history is only in {job.status.output_path}/metrics.jsonl: {problem}")
        return []

    def _importable_folder(self, options: JobOptions) -> Path | None:
        return Path(folder).expanduser().resolve() if (folder := options.get("code")) else None

    def _get_patiently(self, name: str) -> Job:
        return patiently(lambda: self.get(name))

    def _about(self, name: str, method: str, body: Object | None = None) -> Object:
        try:
            if SUBDOMAIN.fullmatch(name):  # any other text could change the request's path
                return self.connection.request(method, f"{self.connection.jobs}/{name}", body)
        except Refused as error:
            if error.status != 404:
                raise
        close = []
        with contextlib.suppress(Error):
            close = difflib.get_close_matches(name, [job.name for job in self.list()], n=1)
        fix = f"Did you mean {close[0]}?" if close else "`ddpjob list -A` shows all jobs"
        raise JobNotFound(f"there is no job {name!r} in the namespace {self.namespace}. {fix}")
