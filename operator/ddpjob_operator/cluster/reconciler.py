"""One reconcile of one job.

It gathers the job's pods and what their agents have said, and asks the lifecycle for a decision. It stores the new
status, and only then tells the agents and creates or deletes pods.
"""

import time
from dataclasses import dataclass, replace
from datetime import datetime, timezone
from typing import Any

from ddpjob.wire.protocol import AgentState
from ddpjob_operator.cluster import observe, pods, rate
from ddpjob_operator.cluster.api import Api
from ddpjob_operator.cluster.cache import Cache
from ddpjob_operator.cluster.cleanup import Cleanup
from ddpjob_operator.cluster.events import Events
from ddpjob_operator.cluster.provision import Provisioner
from ddpjob_operator.cluster.settings import Settings
from ddpjob_operator.lifecycle import roster
from ddpjob_operator.lifecycle.decide import Decision, decide
from ddpjob_operator.lifecycle.situation import Cause, Event, Job, Node
from ddpjob_operator.rendezvous.hub import Hub
from ddpjob_operator.spec.job import JobSpec
from ddpjob_operator.spec.kubernetes import Object, core_path, jobs_path
from ddpjob_operator.spec.status import JobStatus

_PROGRESS_SECONDS = 3.0
_RETRY_SECONDS = 5.0
# A long queue holds many jobs, and its reasons change slowly.
_QUEUE_SECONDS = 30.0
_NO_CLAIM = Event(
    "NoCheckpointClaim",
    "neither checkpoint.claimName nor checkpoint.uri is set, so checkpoints and exports end with their pod",
    warning=True,
)


@dataclass
class _Notes:
    """What is remembered between passes. Losing it costs a write or a retry, and nothing else."""

    written_at: float = 0.0
    obstacle: Cause | None = None
    retry_at: float = 0.0
    # The pods that the last try was for.
    tried: frozenset[str] = frozenset()
    may_have_gang: bool = True


class Reconciler:
    def __init__(self, api: Api, jobs: Cache, pod_cache: Cache, hub: Hub, events: Events, settings: Settings) -> None:
        self._api = api
        self._jobs = jobs
        self._pods = pod_cache
        self._hub = hub
        self._events = events
        self._settings = settings
        self._provisioner = Provisioner(api, jobs, pod_cache, settings)
        self._cleanup = Cleanup(api, pod_cache)
        self._notes: dict[str, _Notes] = {}

    async def reconcile(self, uid: str) -> float | None:
        body = self._jobs.by_uid.get(uid)
        if body is None or "deletionTimestamp" in body["metadata"]:  # Kubernetes deletes what it owned
            self._hub.forget(uid)
            self._notes.pop(uid, None)
            await self._cleanup.end_groups(uid, None, deleted_only=True)
            return _RETRY_SECONDS if await self._cleanup.fail_abandoned(uid, silent=()) else None
        notes = self._notes.setdefault(uid, _Notes())
        spec = JobSpec.model_validate(body["spec"], extra="ignore")  # in an upgrade, the CRD is newer for a while
        job = Job(body["metadata"]["name"], uid, body["metadata"]["generation"], spec)
        stored = JobStatus.model_validate(body.get("status", {}))
        rate.priority.set(rate.Priority.RECOVERY if stored.attempt else rate.Priority.START)
        own_pods = await self._pods_of(uid, body["metadata"]["namespace"], stored)
        now = datetime.now(timezone.utc)
        nodes = {name: self._node_of(job, stored, pod, now) for name, pod in own_pods.items()}

        decision = decide(job, stored, nodes, now, notes.obstacle)
        self._fix_images(job, decision.status, own_pods)
        if stored.pods and len(decision.status.pods) < len(stored.pods):
            await self._provisioner.resize_gang(body["metadata"]["namespace"], job, decision.status)
        is_stored = await self._store(body, stored, decision.status, notes)

        self._hub.announce(uid, decision.directives, set(nodes))
        is_new = stored.observed_generation == 0
        for event in (
            [_NO_CLAIM] if is_new and not (spec.checkpoint.claim_name or spec.checkpoint.uri) else []
        ) + decision.events:
            self._events.post(body, event)
        if await self._provide(body, job, decision, observe.stuck_before_start(own_pods.values(), now), notes):
            return 0.0
        await self._clean_up(body, decision, own_pods)
        is_at_rest = decision.status.is_final or decision.status.phase == "Suspended"
        if spec.scheduling.gang and is_at_rest and notes.may_have_gang:
            await self._cleanup.delete_gang(body["metadata"]["namespace"], job)
        notes.may_have_gang = not is_at_rest
        silent = {name for name, node in nodes.items() if node.agent is None or roster.is_silent(node)}
        delays = [
            decision.again_in_seconds,
            notes.obstacle and _RETRY_SECONDS,
            _RETRY_SECONDS if await self._cleanup.fail_abandoned(uid, silent) else None,
            None if is_stored else _PROGRESS_SECONDS,
        ]
        return min((delay for delay in delays if isinstance(delay, float)), default=None)

    def _node_of(self, job: Job, status: JobStatus, pod: Object, now: datetime) -> Node:
        node = self._hub.with_agent(job.uid, observe.node_of(pod, now))
        # A job that has run waits, as it does for its bucket: the Secret may be back soon.
        if not status.attempt and (problem := observe.missing_secret(pod, job.spec.checkpoint.secret_name, now)):
            return replace(node, agent=AgentState("", 0, setup_problem=problem))  # for the agent that cannot start
        return node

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
        if status.images is None or not (status.attempt or own_pods):
            status.images = pods.images_for(job.spec, self._settings)
        elif status.attempt and "@" not in status.images.trainer:
            pinned = (observe.pulled_digest(pod, status.images.trainer) for pod in own_pods.values())
            status.images.trainer = next(filter(None, pinned), status.images.trainer)

    async def _store(self, body: Object, stored: JobStatus, status: JobStatus, notes: _Notes) -> bool:
        """False if the write was put off, since nothing depends on it."""
        if status == stored:
            return True
        is_early = status.pods == stored.pods and time.monotonic() - notes.written_at < _PROGRESS_SECONDS
        if (is_early or self._api.limit.is_busy) and _essence(status) == _essence(stored):
            return False
        # The body carries its resourceVersion, so this fails if the decision was made on an old status.
        path = f"{jobs_path(body['metadata']['namespace'])}/{body['metadata']['name']}/status"
        self._jobs.put(await self._api.request("PUT", path, {**body, "status": status.as_json()}))
        notes.written_at = time.monotonic()
        return True

    async def _provide(self, body: Object, job: Job, decision: Decision, stuck: Object | None, notes: _Notes) -> bool:
        """True if there is now another obstacle than the status names."""
        before, wanted = notes.obstacle, frozenset(decision.create.values())
        if not decision.create and stuck is None and decision.status.reason != "Queued":
            notes.obstacle = None
        elif time.monotonic() >= notes.retry_at or (wanted and (before is None or not wanted <= notes.tried)):
            notes.retry_at, notes.tried = time.monotonic() + _RETRY_SECONDS, wanted
            if decision.create:
                notes.obstacle = await self._provisioner.create(body, job, decision)
            elif stuck is not None:
                notes.obstacle = await self._provisioner.why_not_mounted(stuck)
            else:
                notes.obstacle = await self._provisioner.why_queued(body["metadata"]["namespace"], job, decision.status)
                notes.retry_at += _QUEUE_SECONDS - _RETRY_SECONDS if notes.obstacle else 0
        if notes.obstacle not in (None, before) and decision.status.current_attempt is not None:
            assert notes.obstacle is not None  # the job trains on, so its status will not say why it cannot grow
            self._events.post(body, Event(notes.obstacle.reason, notes.obstacle.message, warning=True))
        return notes.obstacle != before

    async def _clean_up(self, body: Object, decision: Decision, own_pods: dict[str, Object]) -> None:
        uid, status = body["metadata"]["uid"], decision.status
        await self._cleanup.end_groups(uid, None if status.is_final else status.pod_group)
        await self._cleanup.delete_pods([own_pods[name] for name in decision.delete])
        if status.is_final:
            await self._cleanup.stop_sidecars(uid)
        if decision.has_expired:
            await self._cleanup.delete_job(body)


def _essence(status: JobStatus) -> Object:
    informs_only: dict[str, Any] = dict.fromkeys(
        ("progress", "last_checkpoint", "last_checkpoint_time", "goodput"), True
    )
    details = {"pods": {"__all__": {"seen"}}, "stragglers": {"__all__": {"slowdown"}}}
    return status.model_dump(exclude=informs_only | details)
