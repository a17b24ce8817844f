"""Creates a job's pods, after checking its claim and creating the copy of its code and its PodGroup.

If something that a user could mend stands in the way, such as a missing claim or a full quota, it returns that cause
for the job's status.
"""

import asyncio
import contextlib
import re

from ddpjob_operator.cluster import gangs, pods
from ddpjob_operator.cluster.api import Api, ApiError
from ddpjob_operator.cluster.cache import Cache
from ddpjob_operator.cluster.outputs import Outputs
from ddpjob_operator.cluster.settings import Settings
from ddpjob_operator.cluster.template import BadTemplate
from ddpjob_operator.lifecycle.decide import Decision
from ddpjob_operator.lifecycle.situation import Cause, Job
from ddpjob_operator.spec.kubernetes import Object, core_path
from ddpjob_operator.spec.status import JobStatus

_MAX_MESSAGE = 1000
# The scheduler's, and Kueue's for a group whose pods are still being created.
_BEFORE_PLACEMENT = ("FailedScheduling", "ErrWorkloadCompose")
_BY_ADMISSION = re.compile("PodSecurity|ValidatingAdmissionPolicy|webhook")


class Provisioner:
    def __init__(self, api: Api, jobs: Cache, pod_cache: Cache, settings: Settings) -> None:
        self._api = api
        self._pods = pod_cache
        self._outputs = Outputs(jobs, pod_cache)
        self._settings = settings

    async def create(self, body: Object, job: Job, decision: Decision) -> Cause | None:
        namespace = body["metadata"]["namespace"]
        try:
            wanted = [pods.render(job, decision.status, *slot, self._settings) for slot in decision.create.items()]
            # Spares last, so that they get what is left.
            nodes = sum(not (record.spare or record.seen) for record in decision.status.pods)
            unshared = await self._check_claim(namespace, job, decision)
            only_bars_spares = unshared and unshared.reason == "VolumeNotShareable" and job.spec.nodes == 1
            if only_bars_spares and decision.status.attempt and nodes:
                wanted, unshared = wanted[:1], None  # spares that were added later must not cost a job its recovery
            if obstacle := (
                unshared
                or self._outputs.claim(body)
                or await self._copy_code(namespace, job)
                or await self._form_gang(namespace, job, decision.status)
            ):
                return obstacle
            # One first: if that is refused, so would all the others be.
            for wave in (wanted[:1], wanted[1:nodes], wanted[max(1, nodes) :]):
                await asyncio.gather(*(self._create_pod(namespace, pod) for pod in wave))
        except BadTemplate as error:
            return Cause("InvalidPod", f"{error}. Delete the job, and apply it again with that mended")
        except ApiError as error:
            return _refusal(error)
        return None

    async def resize_gang(self, namespace: str, job: Job, status: JobStatus) -> None:
        """A job that shrinks creates no pod. What stands in the way is said when it next does."""
        try:
            with contextlib.suppress(BadTemplate):
                await self._form_gang(namespace, job, status)
        except ApiError as error:
            _refusal(error)

    async def why_not_mounted(self, pod: Object) -> Cause | None:
        """Only a pod's events say that a volume's ConfigMap or Secret is missing."""
        selector = f"involvedObject.uid={pod['metadata']['uid']},type=Warning"
        events = await self._api.request(
            "GET", core_path("events", pod["metadata"]["namespace"]), fieldSelector=selector
        )
        found = [event for event in events["items"] if event["reason"] not in _BEFORE_PLACEMENT]
        last = max(found, key=lambda event: event.get("lastTimestamp") or "", default=None)
        return Cause(last["reason"], f"{pod['metadata']['name']}: {last['message']}"[:_MAX_MESSAGE]) if last else None

    async def why_queued(self, namespace: str, job: Job, status: JobStatus) -> Cause | None:
        """A gated or unplaced pod does not say why. Kueue and Volcano do, in objects of their own."""
        for path in gangs.verdict_paths(job, status, namespace):
            if verdict := gangs.verdict_in(await self._api.get(path) or {}):
                return Cause("Queued", verdict[:_MAX_MESSAGE])
        return None

    async def _create_pod(self, namespace: str, body: Object) -> None:
        if pod := await self._api.create(core_path("pods", namespace), body):
            self._pods.put(pod)

    async def _check_claim(self, namespace: str, job: Job, decision: Decision) -> Cause | None:
        name = job.spec.checkpoint.claim_name
        # A replacement in mid-run would only be slowed by asking again.
        if name is None or (decision.status.attempt and (decision.status.initial_nodes or 0) > 1):
            return None
        claim = await self._api.get(f"{core_path('persistentvolumeclaims', namespace)}/{name}")
        if claim is None:
            return Cause("ClaimNotFound", f"the claim {name!r} under checkpoint.claimName does not exist")
        modes = claim["spec"]["accessModes"]
        if job.spec.pods > 1 and "ReadWriteMany" not in modes:
            problem = f"the claim {name!r} is {', '.join(modes)}, and {job.spec.pods} nodes must write to it"
            fewer = "one node and no spares" if job.spec.spares else "one node"
            return Cause("VolumeNotShareable", f"{problem}. Use a ReadWriteMany claim, or {fewer}")
        return None

    async def _copy_code(self, namespace: str, job: Job) -> Cause | None:
        """Pods mount a copy, so that a replaced pod runs what its peers run."""
        folder, name = core_path("configmaps", namespace), pods.code_copy_name(job)
        if job.spec.code is None or job.spec.code.archive is not None or await self._api.get(f"{folder}/{name}"):
            return None
        original = await self._api.get(f"{folder}/{job.spec.code.config_map}")
        if original is None:
            return Cause("ConfigMapNotFound", f"the ConfigMap {job.spec.code.config_map!r} under `code` does not exist")
        files: Object = {part: original[part] for part in ("data", "binaryData") if part in original}
        await self._api.create(folder, {"metadata": {"name": name, **pods.owned_by(job)}, "immutable": True, **files})
        return None

    async def _form_gang(self, namespace: str, job: Job, status: JobStatus) -> Cause | None:
        if not job.spec.scheduling.gang:
            return None
        member = pods.render(job, status, 0, job.name, self._settings)
        path, group = gangs.pod_group_path(job, namespace), gangs.pod_group(job, pods.owned_by(job), member["spec"])
        try:
            if await self._api.create(path.rpartition("/")[0], group) is None:
                await self._api.patch(path, {"spec": group["spec"]})
        except ApiError as error:
            if error.status != 404:
                raise
            return Cause("GangSchedulerMissing", f"this cluster has no PodGroup of {group['apiVersion']}. Install it")
        return None


def _refusal(error: ApiError) -> Cause:
    """Raises an error that is not the request's fault, so that it is tried again soon."""
    message = str(error)[:_MAX_MESSAGE]
    if _BY_ADMISSION.search(message):
        return Cause("AdmissionRefused", message)
    if not error.is_refusal:
        raise error
    if "failed quota" in message and "must specify" in message:
        fix = "Delete the job, and apply it again with those under `resources`, or give the namespace a LimitRange"
        return Cause("QuotaExceeded", f"{message}. {fix}")
    return Cause(
        "QuotaExceeded" if "quota" in message else "Forbidden" if error.status == 403 else "InvalidPod", message
    )
