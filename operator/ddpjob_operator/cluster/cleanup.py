"""Frees what a job no longer needs: its pods, its sidecars and its share of a queue. Also deletes an expired job."""

import asyncio
import contextlib
import logging
from collections.abc import Collection, Iterator
from datetime import datetime, timezone

from ddpjob_operator.cluster import gangs, observe, rate
from ddpjob_operator.cluster.api import Api, ApiError
from ddpjob_operator.cluster.cache import Cache
from ddpjob_operator.lifecycle.situation import Job
from ddpjob_operator.spec.kubernetes import Object, core_path, jobs_path

# The kubelet then stops every container. Unlike a deletion, that keeps the logs.
_END_NOW = {"spec": {"activeDeadlineSeconds": 1}}
_FAILED = {"status": {"phase": "Failed", "reason": "NodeLost", "message": "its node does not report the pod's end"}}
_log = logging.getLogger(__name__)


class Cleanup:
    def __init__(self, api: Api, pod_cache: Cache) -> None:
        self._api = api
        self._pods = pod_cache

    async def delete_pods(self, pods: list[Object]) -> None:
        self._note(await asyncio.gather(*(self._api.delete(_path(pod)) for pod in pods)))

    async def end_groups(self, job_uid: str, live_group: str | None, deleted_only: bool = False) -> None:
        """`deleted_only` is for a job that the cache lacks: it may be gone, or not have arrived yet."""
        pods = [pod for pod in self._pods.of_job(job_uid) if "deletionTimestamp" in pod["metadata"] or not deleted_only]
        await self._patch([pod for pod in pods if gangs.is_of_an_ended_group(pod, live_group)], gangs.NO_REPLACEMENT)

    async def fail_abandoned(self, job_uid: str, silent: Collection[str]) -> bool:
        """Kueue counts a pod against the quota until it has ended, which a dead node never reports.

        A node may have lost only its kubelet, so all but the `silent` pods get their grace period to save. Returns
        whether a pod is still leaving.
        """
        now = datetime.now(timezone.utc)
        leaving = [pod for pod in self._pods.of_job(job_uid) if gangs.is_in_a_group(pod) and observe.is_leaving(pod)]
        abandoned = [pod for pod in leaving if observe.is_abandoned(pod, now, pod["metadata"]["name"] not in silent)]
        with _unless_refused():
            self._note(await asyncio.gather(*(self._api.patch(f"{_path(pod)}/status", _FAILED) for pod in abandoned)))
        return bool(leaving)

    async def delete_gang(self, namespace: str, job: Job) -> None:
        """Volcano counts a PodGroup's `minResources` against its queue, even when it has no pod that runs."""
        rate.priority.set(rate.Priority.BACKGROUND)  # a new leader does this for every finished job
        with _unless_refused():
            await self._api.delete(gangs.pod_group_path(job, namespace))

    async def stop_sidecars(self, job_uid: str) -> None:
        """A pod holds its GPUs for as long as any container of it runs."""
        held = [pod for pod in self._pods.of_job(job_uid) if observe.runs_only_sidecars(pod)]
        await self._patch([pod for pod in held if pod["spec"].get("activeDeadlineSeconds") != 1], _END_NOW)

    async def delete_job(self, job: Object) -> None:
        metadata = job["metadata"]
        # Not a later job of the same name, and not one whose time to live was just raised.
        same = {"uid": metadata["uid"], "resourceVersion": metadata["resourceVersion"]}
        options = {"propagationPolicy": "Background", "preconditions": same}
        await self._api.delete(f"{jobs_path(metadata['namespace'])}/{metadata['name']}", options)

    async def _patch(self, pods: list[Object], patch: Object) -> None:
        self._note(await asyncio.gather(*(self._api.patch(_path(pod), patch) for pod in pods)))

    def _note(self, answers: list[Object | None]) -> None:
        for pod in answers:
            if pod is not None and pod["kind"] == "Pod":
                self._pods.put(pod)


def _path(pod: Object) -> str:
    return f"{core_path('pods', pod['metadata']['namespace'])}/{pod['metadata']['name']}"


@contextlib.contextmanager
def _unless_refused() -> Iterator[None]:
    """A policy that forbids this would otherwise fail every pass, and so slow the job's recoveries."""
    try:
        yield
    except ApiError as error:
        if not error.is_refusal:
            raise
        _log.warning("cannot free a job's share of its queue: %s", error)
