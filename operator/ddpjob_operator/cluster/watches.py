"""Keeps the caches of jobs and pods up to date, with watches and a regular full list. Only this module imports kopf.

Only kopf's event handlers are used. Its other kinds add finalizers or write annotations, and none of them can wake a
job when one of its pods changes.
"""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

import kopf

from ddpjob_operator.cluster.api import Api, ApiError
from ddpjob_operator.cluster.cache import Cache, own_uid, version_of
from ddpjob_operator.spec import job
from ddpjob_operator.spec.job import JOB_LABEL
from ddpjob_operator.spec.kubernetes import Object, core_path, jobs_path

_RESYNC_SECONDS = 60
_PAGE = "200"
_log = logging.getLogger(__name__)


class Lag:
    """Notices a dead watch, which kopf's own liveness check does not. Versions are by uid."""

    def __init__(self) -> None:
        self.watched: dict[str, int] = {}
        # A change that one list showed had still not come through a watch by the next.
        self.is_behind = False
        self._listed: dict[str, int] = {}

    def note_list(self, listed: dict[str, int]) -> None:
        still_there = listed.keys() & self._listed.keys()
        self.is_behind = any(self.watched.get(uid, 0) < self._listed[uid] for uid in still_there)
        for uid in self._listed.keys() - listed.keys():
            self.watched.pop(uid, None)
        self._listed = listed


class Watches:
    def __init__(self, api: Api, jobs: Cache, pods: Cache, namespaces: Sequence[str]) -> None:
        """No `namespaces` means all."""
        self.lag = Lag()
        self._api = api
        self._jobs = jobs
        self._pods = pods
        self._namespaces = namespaces

    async def watch(self) -> None:
        """Returns on SIGTERM, and raises if kopf gives up."""
        registry, settings = kopf.OperatorRegistry(), kopf.OperatorSettings()
        settings.posting.enabled = False
        settings.scanning.disabled = True  # which would need the right to list CRDs and namespaces
        settings.watching.label_selectors["", "v1", "pods"] = JOB_LABEL
        settings.watching.server_timeout = 600
        settings.watching.client_timeout = 610

        @kopf.on.login(registry=registry)
        async def login(**options: Any) -> kopf.ConnectionInfo | None:
            return kopf.login_with_service_account(**options)

        kopf.on.event(job.GROUP, job.VERSION, job.PLURAL, id="jobs", registry=registry)(self._feeder(self._jobs))
        kopf.on.event("", "v1", "pods", id="pods", registry=registry)(self._feeder(self._pods))
        # Not `kopf.operator`, which at its end waits for every task of ours, while we still hold the Lease.
        tasks = await kopf.spawn_tasks(
            registry=registry,
            settings=settings,
            standalone=True,
            clusterwide=not self._namespaces,
            namespaces=self._namespaces,
        )
        ended, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        ended.pop().result()

    async def list_all(self) -> None:
        listed: dict[str, int] = {}
        for namespace in [*self._namespaces] or [""]:
            listed |= await self._list(
                self._pods, namespace, core_path("pods", namespace), {"labelSelector": JOB_LABEL}
            )
            listed |= await self._list(self._jobs, namespace, jobs_path(namespace), {})
        self.lag.note_list(listed)

    async def resync(self) -> None:
        """A watch that had to start over never hears of what was deleted in between."""
        while True:
            await asyncio.sleep(_RESYNC_SECONDS)
            try:
                await self.list_all()
            except ApiError as error:
                _log.warning("cannot resync: %s", error)

    def _feeder(self, cache: Cache) -> Callable[..., Coroutine[Any, Any, None]]:
        async def feed(event: Object, **_: Any) -> None:
            item = event["object"]
            if event["type"] == "DELETED":
                self.lag.watched.pop(own_uid(item), None)
                cache.remove(item)
            else:
                self.lag.watched[own_uid(item)] = version_of(item)
                cache.put(item)

        return feed

    async def _list(self, cache: Cache, namespace: str, path: str, query: dict[str, str]) -> dict[str, int]:
        versions = {}
        while True:
            page = await self._api.request("GET", path, None, limit=_PAGE, **query)
            for item in page["items"]:
                versions[own_uid(item)] = version_of(item)
                cache.put(item)
            if not page["metadata"].get("continue"):
                cache.keep_only(versions.keys(), namespace, version_of(page))
                return versions
            query = {**query, "continue": page["metadata"]["continue"]}
