"""The values that the clients hand back: a `Job`, the `Result` of `fit`, and the exception for a failed `fit`."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

from typing_extensions import Unpack

from ddpjob_operator.client.downloading import DownloadOptions, download
from ddpjob_operator.client.outputs import Output
from ddpjob_operator.errors import Error
from ddpjob_operator.spec.job import JobSpec
from ddpjob_operator.spec.status import JobStatus, parse_time


@dataclass(frozen=True)
class Job:
    """A job as it was at one moment. It never changes, so call the client's `get` for a newer one."""

    name: str
    """The job's name, which the client's methods take."""
    namespace: str | None
    """The job's Kubernetes namespace, or `None` for a job on this machine."""
    uid: str
    """The job's unique id, which tells it from an earlier job of the same name."""
    created: datetime
    """When the job was created."""
    spec: JobSpec = field(repr=False)
    """What the job was asked to do: the fields of a DDPJob's `spec` in snake case, such as `spec.gpus_per_node`."""
    status: JobStatus = field(repr=False)
    """How the job is doing: the fields of a DDPJob's `status` in snake case, such as `status.last_checkpoint`."""
    is_current: bool
    """Whether `status` reflects the latest `spec`. After a change, it is false until the operator has seen that."""
    manifest: dict[str, Any] = field(repr=False)
    """The whole DDPJob object, as `kubectl get -o json` prints it."""

    @property
    def is_kept(self) -> bool:
        """Whether the job's output outlives its pods, because it is on a volume, in a bucket or on this machine."""
        return self.namespace is None or bool(self.spec.checkpoint.claim_name or self.spec.checkpoint.uri)

    @property
    def output_text(self) -> str:
        """Where the job's output is, in words for a message: a path, a URI, or a path and the name of its claim."""
        claim, path = self.spec.checkpoint.claim_name, self.status.output_path
        return f"{path} on the claim {claim}" if claim and self.namespace else path or self.spec.checkpoint.uri or ""

    @classmethod
    def of(cls, manifest: dict[str, Any]) -> "Job":
        """Parses a DDPJob object.

        Args:
            manifest: The object as the API server returns it. The job keeps this dict, and removes
                `metadata.managedFields` from it.

        Returns:
            The job. Its `spec` and `status` leave out fields that this release does not know.
        """
        metadata, status = manifest["metadata"], JobStatus.model_validate(manifest.get("status", {}))
        metadata.pop("managedFields", None)
        return cls(
            name=metadata["name"],
            namespace=metadata.get("namespace"),
            uid=metadata["uid"],
            created=parse_time(metadata["creationTimestamp"]),
            spec=JobSpec.model_validate(manifest["spec"], extra="ignore"),  # the operator may be newer than this client
            status=status,
            is_current=status.observed_generation >= metadata["generation"],
            manifest=manifest,
        )


@dataclass(frozen=True)
class Result:
    """What `fit` returns for a job that has succeeded."""

    metrics: dict[str, float]
    """The last value of each metric that the function gave to `run.report`, by name."""
    history: list[dict[str, float]] = field(repr=False)
    """One row for each step that had a report, with rank 0's values and the key `"step"`. From a cluster, a very long
    history is thinned evenly."""
    checkpoint: str | None
    """The folder of the last checkpoint, in the same form as `output_path`, or `None` if the job has saved none."""
    output_path: str
    """The job's output folder: a path on this machine, a bucket's URI, or a path relative to the cluster's volume."""
    job: Job = field(repr=False)
    """The finished job. It stays, with its logs, until you call the client's `delete`."""
    _opener: Callable[[], Output] | None = field(default=None, repr=False, compare=False)

    def download(self, path: str | os.PathLike[str] | None = None, **options: Unpack[DownloadOptions]) -> Path:
        """Copies the job's output folder to this machine, as the client's `download` does.

        Unlike that method, it also works after the job has been deleted.

        Args:
            path: The folder to copy into. By default, a folder with the job's name in the current directory.
            **options: Which files and checkpoints to copy. `DownloadOptions` describes each.

        Returns:
            The folder that holds the copy.

        Raises:
            Error: This result did not come from `fit`, or the copy fails as the client's `download` can.
        """
        if self._opener is None:
            raise Error("this result did not come from `fit`. Call the client's `download`")
        return download(self._opener, path or self.job.name, **options)


class JobFailed(Error):
    """The job that `fit` started has failed.

    The exception's text gives the reason, and ends with the traceback of the worker that failed first.
    """

    def __init__(self, job: Job) -> None:
        """Builds the exception's text from a job's status.

        Args:
            job: The failed job.
        """
        status, failure = job.status, job.status.last_failure
        self.job = job
        """The failed job. Its `status.reason` and `status.last_failure` say what went wrong."""
        # An earlier fault that the job survived is not why it ran out of time.
        is_the_cause = failure is not None and status.reason not in ("DeadlineExceeded", "StartTimeout")
        self.traceback = failure.message if failure and is_the_cause else ""
        """The end of the traceback of the worker that failed first, or what else is known about the fault. It is empty
        if there was no fault, or if the job ran past its deadline or its start timeout."""
        super().__init__(f"the job {job.name} failed. {status.reason}: {status.message}\n{self.traceback}".rstrip())

    def __reduce__(self) -> tuple[type, tuple[Job]]:
        return type(self), (self.job,)
