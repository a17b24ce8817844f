"""Creates and deletes what a job's decision calls for."""

import asyncio

from ddpjob_operator.cluster import pods
from ddpjob_operator.cluster.api import Api, ApiError, Object, core_path
from ddpjob_operator.cluster.cache import Cache
from ddpjob_operator.cluster.settings import Settings
from ddpjob_operator.cluster.template import BadTemplate
from ddpjob_operator.lifecycle.decide import Decision
from ddpjob_operator.lifecycle.situation import Cause, Job

_MAX_MESSAGE = 1000


class Provisioner:
    def __init__(self, api: Api, pod_cache: Cache, settings: Settings) -> None:
        self._api = api
        self._pods = pod_cache
        self._settings = settings

    async def delete(self, namespace: str, names: list[str]) -> None:
        for pod in await asyncio.gather(
            *(self._api.delete(f"{core_path('pods', namespace)}/{name}") for name in names)
        ):
            if pod is not None and pod["kind"] == "Pod":
                self._pods.put(pod)

    async def create(self, namespace: str, job: Job, decision: Decision) -> Cause | None:
        """Returns what stands in the way, if a user could do something about it."""
        try:
            bodies = [pods.render(job, decision.status, *slot, self._settings) for slot in decision.create.items()]
            if missing := await self._copy_code(namespace, job):
                return missing
            # One first: if that is refused, so would all the others be.
            for wave in (bodies[:1], bodies[1:]):
                await asyncio.gather(*(self._create_pod(namespace, body) for body in wave))
        except BadTemplate as error:
            return Cause("InvalidPod", f"{error}. Delete the job, and apply it again with that mended")
        except ApiError as error:
            if not error.is_refusal:
                raise
            reason = "QuotaExceeded" if "quota" in str(error) else "Forbidden" if error.status == 403 else "InvalidPod"
            return Cause(reason, str(error)[:_MAX_MESSAGE])
        return None

    async def _create_pod(self, namespace: str, body: Object) -> None:
        if pod := await self._api.create(core_path("pods", namespace), body):
            self._pods.put(pod)

    async def _copy_code(self, namespace: str, job: Job) -> Cause | None:
        """Pods mount a copy, so that a replaced pod runs what its peers run."""
        folder, name = core_path("configmaps", namespace), pods.code_copy_name(job)
        if job.spec.code is None or await self._api.get(f"{folder}/{name}"):
            return None
        original = await self._api.get(f"{folder}/{job.spec.code.config_map}")
        if original is None:
            return Cause("ConfigMapNotFound", f"the ConfigMap {job.spec.code.config_map!r} under `code` does not exist")
        files: Object = {part: original[part] for part in ("data", "binaryData") if part in original}
        await self._api.create(folder, {"metadata": {"name": name, **pods.owned_by(job)}, "immutable": True, **files})
        return None
