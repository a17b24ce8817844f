"""The page's two sources of jobs, which have the same methods: a cluster, or a folder of local runs.

A job's key is its name in the page's URLs: NAMESPACE.NAME on a cluster, and its output folder's name otherwise.
"""

import contextlib
import functools
import os
import pwd
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Protocol

from ddpjob.wire.log_files import folder_of_job
from ddpjob_operator.client import reader
from ddpjob_operator.client.in_folder import FolderClient
from ddpjob_operator.client.job import Job
from ddpjob_operator.client.job_logs import JobLog
from ddpjob_operator.client.kept_logs import KeptLogs
from ddpjob_operator.client.log_lines import LogLine, LogQuery
from ddpjob_operator.client.on_cluster import Client
from ddpjob_operator.client.outputs import Output
from ddpjob_operator.errors import JobNotFound
from ddpjob_operator.local.presence import PastEvent
from ddpjob_operator.spec.job import OWNER_ANNOTATION
from ddpjob_operator.spec.metadata import NAMESPACE

_LOOK_SECONDS = 0.5


class Log(Protocol):
    def so_far(self) -> Iterator[LogLine]: ...

    def following(self, is_over: Callable[[], bool]) -> Iterator[LogLine]: ...


def key_of(job: Job) -> str:
    """A namespace's name has no dot."""
    return job.name if job.namespace is None else f"{job.namespace}.{job.name}"


class OnCluster:
    is_local = False

    def __init__(self, client: Client, all_namespaces: bool) -> None:
        self.all_namespaces = all_namespaces
        scope = "all namespaces" if all_namespaces else f"namespace {client.namespace}"
        self.title = f"{client.connection.choice[1] or 'this cluster'}, {scope}"
        self._own = client
        self._clients = {client.namespace: client}

    def jobs(self) -> list[Job]:
        return self._own.list(all_namespaces=self.all_namespaces)

    def get(self, key: str) -> Job:
        namespace, _, name = key.partition(".")
        if not (NAMESPACE.fullmatch(namespace) and name):
            raise JobNotFound(f"{key!r} names no job. It should be NAMESPACE.NAME")
        return self._client_in(namespace).get(name)

    def client_of(self, job: Job) -> Client:
        return self._client_in(job.namespace or "")

    def owner_of(self, job: Job) -> str:
        metadata = job.manifest["metadata"]
        return str(metadata.get("annotations", {}).get(OWNER_ANNOTATION) or metadata.get("labels", {}).get("owner", ""))

    def events_of(self, job: Job) -> list[PastEvent]:
        connection = self.client_of(job).connection
        events = connection.items(f"{connection.core}/events", fieldSelector=f"involvedObject.uid={job.uid}")
        return [
            PastEvent(
                time=each.get("lastTimestamp") or each["metadata"]["creationTimestamp"],
                reason=each.get("reason", ""),
                message=each.get("message", ""),
                warning=each.get("type") == "Warning",
            )
            for each in sorted(events, key=lambda each: int(each["metadata"]["resourceVersion"]))
        ]

    def log_of(self, job: Job, query: LogQuery) -> Log:
        client = self.client_of(job)
        return JobLog(client.connection, job, functools.partial(self.open_output, job), query)

    def open_output(self, job: Job, is_for_curves: bool = False) -> Output:
        """In a pod of the job's own where that has the files, since a new pod takes seconds to start."""
        client = self.client_of(job)
        if job.status.current_attempt is not None and (is_for_curves or not job.spec.checkpoint.uri):
            return reader.open_beside_rank_0(client.connection, job)
        return client.output(job.name)

    def _client_in(self, namespace: str) -> Client:
        if namespace not in self._clients:
            kubeconfig, context = self._own.connection.choice
            self._clients[namespace] = Client(namespace, context=context, kubeconfig=kubeconfig)
        return self._clients[namespace]


class InFolder:
    is_local, all_namespaces = True, False

    def __init__(self, folder: Path) -> None:
        self._client = FolderClient(folder)
        self.title = str(self._client.folder)

    def jobs(self) -> list[Job]:
        return self._client.list()

    def get(self, key: str) -> Job:
        return self._client.get(key)

    def client_of(self, job: Job) -> FolderClient:
        return self._client

    def owner_of(self, job: Job) -> str:
        with contextlib.suppress(OSError, KeyError, JobNotFound):
            return _user_name(self._client.output_of(job.name).stat().st_uid)
        return ""

    def events_of(self, job: Job) -> list[PastEvent]:
        return record.events if (record := self._client.record(job.name)) else []

    def log_of(self, job: Job, query: LogQuery) -> Log:
        folder = folder_of_job(job.manifest["metadata"]["name"], job.uid)
        if not job.uid:  # a folder with no record shows the job that has written last
            kept = [*self._client.output_of(job.name).glob("logs/*/")]
            folder = f"logs/{max(kept, key=os.path.getmtime).name}" if kept else folder
        return _KeptLog(KeptLogs(self.open_output(job), folder, query), query)

    def open_output(self, job: Job, is_for_curves: bool = False) -> Output:
        return self._client.output(job.name)


Place = OnCluster | InFolder


class _KeptLog:
    def __init__(self, kept: KeptLogs, query: LogQuery) -> None:
        self._kept, self._tail = kept, query.tail or 0

    def so_far(self) -> Iterator[LogLine]:
        return (line for _, line in [*self._kept.lines(self._kept.files)][-self._tail :])

    def following(self, is_over: Callable[[], bool]) -> Iterator[LogLine]:
        while not is_over():
            time.sleep(_LOOK_SECONDS)
            yield from (line for _, line in self._kept.new_lines())


@functools.cache
def _user_name(uid: int) -> str:
    return pwd.getpwuid(uid).pw_name
