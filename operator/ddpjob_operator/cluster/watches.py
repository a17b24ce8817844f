"""Feeds the caches. The one module that imports kopf.

Only kopf's event handlers are used. Its other kinds add finalizers or write annotations, and none of them can wake
a job when one of its pods changes.
"""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from typing import Any

import kopf

from ddpjob_operator.cluster.api import Api, ApiError, Object, core_path, jobs_path
from ddpjob_operator.cluster.cache import Cache
from ddpjob_operator.cluster.pods import JOB_LABEL
from ddpjob_operator.spec import job

_RESYNC_SECONDS = 60
_PAGE = "500"
_log = logging.getLogger(__name__)


async def watch(jobs: Cache, pods: Cache) -> None:
    registry, settings = kopf.OperatorRegistry(), kopf.OperatorSettings()
    settings.posting.enabled = False
    settings.scanning.disabled = True  # which would need the right to list CRDs and namespaces
    settings.watching.label_selectors["", "v1", "pods"] = JOB_LABEL
    settings.watching.server_timeout = 120
    settings.watching.client_timeout = 130

    @kopf.on.login(registry=registry)
    async def login(**options: Any) -> kopf.ConnectionInfo | None:
        return kopf.login_with_service_account(**options)

    kopf.on.event(job.GROUP, job.VERSION, job.PLURAL, id="jobs", registry=registry)(_feeder(jobs))
    kopf.on.event("", "v1", "pods", id="pods", registry=registry)(_feeder(pods))
    await kopf.operator(registry=registry, settings=settings, standalone=True, clusterwide=True)


def _feeder(cache: Cache) -> Callable[..., Coroutine[Any, Any, None]]:
    async def feed(event: Object, **_: Any) -> None:
        (cache.remove if event["type"] == "DELETED" else cache.put)(event["object"])

    return feed


async def list_all(api: Api, jobs: Cache, pods: Cache) -> None:
    for cache, path, query in ((pods, core_path("pods"), {"labelSelector": JOB_LABEL}), (jobs, jobs_path(), {})):
        page = await api.request("GET", path, None, limit=_PAGE, **query)
        items = page["items"]
        while token := page["metadata"].get("continue"):
            page = await api.request("GET", path, None, limit=_PAGE, **{"continue": token, **query})
            items += page["items"]
        cache.replace_all(items, int(page["metadata"]["resourceVersion"]))


async def resync(api: Api, jobs: Cache, pods: Cache) -> None:
    """A watch that had to start over never hears of what was deleted in between."""
    while True:
        await asyncio.sleep(_RESYNC_SECONDS)
        try:
            await list_all(api, jobs, pods)
        except ApiError as error:
            _log.warning("cannot resync: %s", error)
