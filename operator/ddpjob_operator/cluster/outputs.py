"""Keeps two live jobs out of one output folder, where each would resume from and prune the other's checkpoints."""

import posixpath

from ddpjob_operator.cluster.cache import Cache, own_uid, owner_uid
from ddpjob_operator.lifecycle.situation import Cause
from ddpjob_operator.spec.job import GROUP, CheckpointPolicy
from ddpjob_operator.spec.kubernetes import Object

OUTPUT_ANNOTATION = f"{GROUP}/output"


def output_key(checkpoint: CheckpointPolicy, path: str | None) -> str | None:
    """None for a folder that no other job can reach."""
    claim = checkpoint.claim_name
    return checkpoint.output_uri or (f"{claim}:{posixpath.normpath(path)}" if claim and path else None)


class Outputs:
    def __init__(self, jobs: Cache, pods: Cache) -> None:
        self._jobs = jobs
        self._pods = pods
        # Jobs that were let in, and may have no pod yet to show for it.
        self._admitted: set[str] = set()

    def claim(self, job: Object) -> Cause | None:
        """A default path is the job's own, so only a given one can be taken.

        Other namespaces do not count: with their own Secrets, the same URI may well be on another server.
        """
        uid, key = own_uid(job), _key_of(job)
        self._admitted &= self._jobs.by_uid.keys()
        if key is None or self._holds_its_output(job):
            return None
        namespace, path = job["metadata"]["namespace"], _given_place(job)
        for other in self._jobs.by_uid.values():
            is_rival = other["metadata"]["namespace"] == namespace and _key_of(other) == key and own_uid(other) != uid
            if is_rival and "completionTime" not in other.get("status", {}) and self._holds_its_output(other):
                name = other["metadata"]["name"]
                return Cause(
                    "OutputInUse", f"the job {name} uses {path!r}. This one starts once that is finished or deleted"
                )
        for pod in self._pods.by_uid.values():
            metadata = pod["metadata"]
            writes_there = (metadata["namespace"], metadata["annotations"].get(OUTPUT_ANNOTATION)) == (namespace, key)
            if writes_there and owner_uid(pod) != uid and pod["status"].get("phase") == "Running":
                return Cause(
                    "OutputInUse", f"the pod {metadata['name']} of an earlier job may still be saving to {path!r}"
                )
        self._admitted.add(uid)
        return None

    def _holds_its_output(self, job: Object) -> bool:
        uid, has_default_path = own_uid(job), _given_place(job) is None
        has_started = job.get("status", {}).get("attempt", 0) > 0 or bool(self._pods.of_job(uid))
        return has_default_path or has_started or uid in self._admitted


def _key_of(job: Object) -> str | None:
    checkpoint = _checkpoint_of(job)
    return output_key(checkpoint, checkpoint.path or job.get("status", {}).get("outputPath"))


def _given_place(job: Object) -> str | None:
    checkpoint = _checkpoint_of(job)
    return checkpoint.output_uri or checkpoint.path


def _checkpoint_of(job: Object) -> CheckpointPolicy:
    return CheckpointPolicy.model_validate(job["spec"]["checkpoint"], extra="ignore")
