"""What the clients return."""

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
    """A job at one moment. `spec` and `status` have a DDPJob's fields, in snake case."""

    name: str
    # None on this machine.
    namespace: str | None
    uid: str
    created: datetime
    spec: JobSpec = field(repr=False)
    status: JobStatus = field(repr=False)
    # The status answers the spec as it is now.
    is_current: bool
    # The whole object, as `kubectl get -o json` prints it.
    manifest: dict[str, Any] = field(repr=False)

    @property
    def is_kept(self) -> bool:
        """Its output outlives its pods."""
        return self.namespace is None or bool(self.spec.checkpoint.claim_name or self.spec.checkpoint.uri)

    @property
    def output_text(self) -> str:
        """Where its output is, for a message."""
        claim, path = self.spec.checkpoint.claim_name, self.status.output_path
        return f"{path} on the claim {claim}" if claim and self.namespace else path or self.spec.checkpoint.uri or ""

    @classmethod
    def of(cls, manifest: dict[str, Any]) -> "Job":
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
    # The last value of each name that was given to `run.report`.
    metrics: dict[str, float]
    # Rank 0's values, with the key "step", for each step that had a report.
    history: list[dict[str, float]] = field(repr=False)
    # The last checkpoint's folder. As `output_path`, it is a URI, or on a cluster relative to the volume.
    checkpoint: str | None
    output_path: str
    job: Job = field(repr=False)
    _opener: Callable[[], Output] | None = field(default=None, repr=False, compare=False)

    def download(self, path: str | os.PathLike[str] | None = None, **options: Unpack[DownloadOptions]) -> Path:
        """As the client's `download`, and also once the job is deleted."""
        if self._opener is None:
            raise Error("this result did not come from `fit`. Call the client's `download`")
        return download(self._opener, path or self.job.name, **options)


class JobFailed(Error):
    """Its text ends with the traceback of the worker that failed first."""

    def __init__(self, job: Job) -> None:
        status, failure = job.status, job.status.last_failure
        self.job = job
        # An earlier fault that the job survived is not why it ran out of time.
        is_the_cause = failure is not None and status.reason not in ("DeadlineExceeded", "StartTimeout")
        self.traceback = failure.message if failure and is_the_cause else ""
        super().__init__(f"the job {job.name} failed. {status.reason}: {status.message}\n{self.traceback}".rstrip())

    def __reduce__(self) -> tuple[type, tuple[Job]]:
        return type(self), (self.job,)
