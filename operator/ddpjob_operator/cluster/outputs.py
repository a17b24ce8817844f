"""Keeps two live jobs out of one output folder, where each would resume from and prune the other's checkpoints."""

import posixpath

from ddpjob_operator.cluster.cache import Cache, own_uid, owner_uid
from ddpjob_operator.lifecycle.situation import Cause
from ddpjob_operator.spec.job import GROUP
from ddpjob_operator.spec.kubernetes import Object

OUTPUT_ANNOTATION = f"{GROUP}/output"


def output_key(claim: str, path: str) -> str:
    return f"{claim}:{posixpath.normpath(path)}"


class Outputs:
    def __init__(self, jobs: Cache, pods: Cache) -> None:
        self._jobs = jobs
        self._pods = pods
        # Jobs that were let in, and may have no pod yet to show for it.
        self._admitted: set[str] = set()

    def claim(self, job: Object) -> Cause | None:
        """A default path is the job's own, so only a given one can be taken."""
        uid, key = own_uid(job), _key_of(job)
        self._admitted &= self._jobs.by_uid.keys()
        if key is None or "path" not in job["spec"]["checkpoint"] or self._holds_its_output(job):
            return None
        namespace, path = job["metadata"]["namespace"], job["spec"]["checkpoint"]["path"]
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
        uid, has_default_path = own_uid(job), "path" not in job["spec"]["checkpoint"]
        has_started = job.get("status", {}).get("attempt", 0) > 0 or bool(self._pods.of_job(uid))
        return has_default_path or has_started or uid in self._admitted


def _key_of(job: Object) -> str | None:
    checkpoint = job["spec"]["checkpoint"]
    path = checkpoint.get("path") or job.get("status", {}).get("outputPath")
    return output_key(checkpoint["claimName"], path) if path and "claimName" in checkpoint else None
