"""One pass over one job: gather, ask the lifecycle, store its status, and only then act."""

import time
from dataclasses import dataclass
from datetime import datetime, timezone

from ddpjob_operator.cluster import observe, pods
from ddpjob_operator.cluster.api import Api, Object, core_path, jobs_path
from ddpjob_operator.cluster.cache import Cache
from ddpjob_operator.cluster.events import Events
from ddpjob_operator.cluster.provision import Provisioner
from ddpjob_operator.cluster.settings import Settings
from ddpjob_operator.lifecycle.decide import decide
from ddpjob_operator.lifecycle.situation import Cause, Event, Job
from ddpjob_operator.rendezvous.hub import Hub
from ddpjob_operator.spec.job import JobSpec
from ddpjob_operator.spec.status import JobStatus

_PROGRESS_SECONDS = 3.0
_RETRY_SECONDS = 5.0
_NO_CLAIM = Event(
    "NoCheckpointClaim", "checkpoint.claimName is not set, so checkpoints and exports end with their pod", warning=True
)


@dataclass
class _Notes:
    """What is remembered between passes. Losing it costs a write or a retry, and nothing else."""

    written_at: float = 0.0
    obstacle: Cause | None = None
    retry_at: float = 0.0


class Reconciler:
    def __init__(self, api: Api, jobs: Cache, pod_cache: Cache, hub: Hub, events: Events, settings: Settings) -> None:
        self._api = api
        self._jobs = jobs
        self._pods = pod_cache
        self._hub = hub
        self._events = events
        self._settings = settings
        self._provisioner = Provisioner(api, pod_cache, settings)
        self._notes: dict[str, _Notes] = {}

    async def reconcile(self, uid: str) -> float | None:
        body = self._jobs.by_uid.get(uid)
        if body is None or "deletionTimestamp" in body["metadata"]:  # Kubernetes deletes what it owned
            self._hub.forget(uid)
            self._notes.pop(uid, None)
            return None
        notes, namespace = self._notes.setdefault(uid, _Notes()), body["metadata"]["namespace"]
        job = Job(body["metadata"]["name"], uid, body["metadata"]["generation"], JobSpec.model_validate(body["spec"]))
        stored = JobStatus.model_validate(body.get("status", {}))
        own_pods = await self._pods_of(uid, namespace, stored)
        now = datetime.now(timezone.utc)
        nodes = {name: self._hub.with_agent(uid, observe.node_of(pod, now)) for name, pod in own_pods.items()}

        decision = decide(job, stored, nodes, now, notes.obstacle)
        self._fix_images(job, decision.status, own_pods)
        await self._store(body, stored, decision.status, notes)

        self._hub.announce(uid, decision.directives, set(nodes))
        is_new = stored.observed_generation == 0
        for event in ([_NO_CLAIM] if is_new and not job.spec.checkpoint.claim_name else []) + decision.events:
            self._events.post(body, event)
        before = notes.obstacle
        if not decision.create:
            notes.obstacle = None
        elif notes.obstacle is None or time.monotonic() >= notes.retry_at:
            notes.obstacle = await self._provisioner.create(namespace, job, decision)
            notes.retry_at = time.monotonic() + _RETRY_SECONDS
        await self._provisioner.delete(namespace, decision.delete)
        if notes.obstacle != before:
            return 0.0
        return min(_RETRY_SECONDS, decision.again_in_seconds or _RETRY_SECONDS) if before else decision.again_in_seconds

    async def _pods_of(self, uid: str, namespace: str, status: JobStatus) -> dict[str, Object]:
        cached = {pod["metadata"]["name"] for pod in self._pods.of_job(uid)}
        for record in status.pods if not status.is_final else ():
            # The cache may be behind, and a pod that is taken for lost ends an attempt.
            if record.seen and record.name not in cached:
                pod = await self._api.get(f"{core_path('pods', namespace)}/{record.name}")
                if pod is not None:
                    self._pods.put(pod)
        return {
            pod["metadata"]["name"]: pod for pod in self._pods.of_job(uid) if pod["metadata"]["namespace"] == namespace
        }

    def _fix_images(self, job: Job, status: JobStatus, own_pods: dict[str, Object]) -> None:
        """Neither a moved tag nor an upgrade of the chart may change what a replaced pod runs."""
        images = status.images = status.images or pods.images_for(job.spec, self._settings)
        if "@" not in images.trainer:
            pinned = (observe.pulled_digest(pod, images.trainer) for pod in own_pods.values())
            images.trainer = next(filter(None, pinned), images.trainer)

    async def _store(self, body: Object, stored: JobStatus, status: JobStatus, notes: _Notes) -> None:
        if status == stored:
            return
        only_progress = status.model_copy(update={"progress": stored.progress}) == stored
        if only_progress and time.monotonic() - notes.written_at < _PROGRESS_SECONDS:
            return
        # The body carries its resourceVersion, so this fails if the decision was made on an old status.
        path = f"{jobs_path(body['metadata']['namespace'])}/{body['metadata']['name']}/status"
        self._jobs.put(await self._api.request("PUT", path, {**body, "status": status.as_json()}))
        notes.written_at = time.monotonic()
