"""The operator's in-memory copy of all DDPJobs and their pods, so that a reconcile need not ask the API server.

Watches, lists and the answers to the operator's own writes all feed it. Each change wakes the job that it concerns.
"""

import collections
from collections.abc import Callable, Collection

from ddpjob_operator.spec import job
from ddpjob_operator.spec.kubernetes import Object

_DELETIONS_REMEMBERED = 10_000


def version_of(item: Object) -> int:
    return int(item["metadata"]["resourceVersion"])


def own_uid(item: Object) -> str:
    return str(item["metadata"]["uid"])


def owner_uid(pod: Object) -> str | None:
    """By uid and not by label, so that a job never meets the pods of an earlier one with its name."""
    owners = pod["metadata"].get("ownerReferences", [])
    return next((owner["uid"] for owner in owners if owner.get("controller") and owner["kind"] == job.KIND), None)


class Cache:
    """Objects of one kind, grouped by their job. An older version never replaces a newer one."""

    def __init__(
        self,
        job_of: Callable[[Object], str | None],
        on_change: Callable[[str], None],
        trim: Callable[[Object], Object] = lambda item: item,
    ) -> None:
        self.by_uid: dict[str, Object] = {}
        self._by_job: dict[str, set[str]] = {}
        self._deleted: collections.OrderedDict[str, None] = collections.OrderedDict()
        self._job_of = job_of
        self._on_change = on_change
        self._trim = trim

    def of_job(self, job_uid: str) -> list[Object]:
        return [self.by_uid[uid] for uid in self._by_job.get(job_uid, ())]

    def put(self, item: Object) -> None:
        uid, job_uid = own_uid(item), self._job_of(item)
        known = self.by_uid.get(uid)
        if uid in self._deleted or (known is not None and version_of(known) >= version_of(item)):
            return
        if known is not None and self._job_of(known) != job_uid:
            self._drop(uid)
        if job_uid is not None:
            item["metadata"].pop("managedFields", None)  # most of an object's size
            self.by_uid[uid] = self._trim(item)
            self._by_job.setdefault(job_uid, set()).add(uid)
            self._on_change(job_uid)

    def remove(self, item: Object) -> None:
        self._deleted[own_uid(item)] = None
        if len(self._deleted) > _DELETIONS_REMEMBERED:
            self._deleted.popitem(last=False)
        self._drop(own_uid(item))

    def keep_only(self, listed: Collection[str], namespace: str, list_version: int) -> None:
        """Drops what a list of `namespace`, or with "" of all, should have shown and did not."""
        for uid, known in list(self.by_uid.items()):
            if (
                uid not in listed
                and version_of(known) <= list_version
                and namespace in ("", known["metadata"]["namespace"])
            ):
                self._drop(uid)

    def _drop(self, uid: str) -> None:
        if (known := self.by_uid.pop(uid, None)) is not None and (job_uid := self._job_of(known)) is not None:
            self._by_job[job_uid].discard(uid)
            if not self._by_job[job_uid]:
                del self._by_job[job_uid]
            self._on_change(job_uid)
