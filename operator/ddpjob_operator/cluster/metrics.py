"""The Prometheus metrics that the operator serves at /metrics.

A job's series are computed from its stored status, so they survive the end of its pods and a restart of the operator.
"""

import collections
import typing
from collections.abc import Iterator
from datetime import datetime, timezone

from prometheus_client import CollectorRegistry, Gauge, Histogram, ProcessCollector, disable_created_metrics
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ddpjob_operator.cluster.cache import Cache
from ddpjob_operator.lifecycle.blame import FAULTS
from ddpjob_operator.spec.kubernetes import Object
from ddpjob_operator.spec.status import Goodput, Phase, parse_time

_PHASES = typing.get_args(Phase)
# Each is there from the start, since `increase` misses the first count of a new series.
_REASONS = (*FAULTS, "Resizing", "Suspending", "PodLeaving")
# Their meaning, and their labels beside namespace and ddpjob.
_JOB_SERIES: dict[str, tuple[str, ...]] = {
    "ddpjob_job_phase": ("1 for the job's phase, and 0 for the others.", "phase"),
    "ddpjob_job_queued": ("1 while the job waits in a queue.",),
    "ddpjob_spares": ("The job's spare pods, ready or not.",),
    "ddpjob_spares_ready": ("Those that could take a node's place at once.",),
    "ddpjob_restarts_total": ("Attempts that followed another, by why that one ended.", "reason"),
    "ddpjob_recovery_seconds": ("How long the last recovery took.",),
    "ddpjob_goodput_ratio": ("The share of the job's time that went into useful steps.",),
    "ddpjob_time_seconds_total": ("Where the job's time has gone.", "part"),
    "ddpjob_straggler_slowdown_ratio": ("A steadily slower rank's own time, over the median rank's.", "rank", "node"),
    "ddpjob_checkpoint_age_seconds": ("Time since the last checkpoint, or since the job was started or resumed.",),
    "ddpjob_checkpoint_interval_seconds": ("The job's checkpoint.everySeconds.",),
    "ddpjob_step": ("Finished steps.",),
    "ddpjob_reported": ("The last value given to run.report.", "name"),
    "ddpjob_checkpoint_step": ("The step that was last committed.",),
}

_Sample = tuple[str, float, list[str]]


class Metrics(Collector):
    def __init__(self, jobs: Cache) -> None:
        self._jobs = jobs
        disable_created_metrics()
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        self.leader = Gauge("ddpjob_operator_leader", "1 on the replica that leads.", registry=self.registry)
        self.reconcile_seconds = Histogram(
            "ddpjob_reconcile_duration_seconds", "Time of one pass over a job.", registry=self.registry
        )

    def collect(self) -> Iterator[Metric]:
        jobs = list(self._jobs.by_uid.values())
        counts = collections.Counter(job.get("status", {}).get("phase", "Pending") for job in jobs)
        gauge = GaugeMetricFamily("ddpjob_jobs", "Jobs by phase.", labels=["phase"])
        for phase in _PHASES:
            gauge.add_metric([phase], counts[phase])
        yield gauge
        families = {
            name: (CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily)(
                name, meaning, labels=["namespace", "ddpjob", *labels]
            )
            for name, (meaning, *labels) in _JOB_SERIES.items()
        }
        # A job that was just replaced may be in the cache twice.
        for about, job in {(each["metadata"]["namespace"], each["metadata"]["name"]): each for each in jobs}.items():
            for name, value, labels in _samples_of(job):
                families[name].add_metric([*about, *labels], value)
        yield from families.values()


def _samples_of(job: Object) -> Iterator[_Sample]:
    status = job.get("status", {})
    for phase in _PHASES:
        yield "ddpjob_job_phase", status.get("phase", "Pending") == phase, [phase]
    yield "ddpjob_job_queued", status.get("reason") == "Queued", []
    if spares := status.get("spares"):
        yield "ddpjob_spares", len(spares), []
        yield "ddpjob_spares_ready", sum(spare["ready"] for spare in spares), []
    for reason, count in (dict.fromkeys(_REASONS, 0) | status.get("restartsByReason", {})).items():
        yield "ddpjob_restarts_total", count, [reason]
    if "lastRecoverySeconds" in status:
        yield "ddpjob_recovery_seconds", status["lastRecoverySeconds"], []
    if goodput := status.get("goodput"):
        yield "ddpjob_goodput_ratio", goodput["ratio"], []
        for part, seconds in Goodput.model_validate(goodput).parts().items():
            yield "ddpjob_time_seconds_total", seconds, [part]
    for each in status.get("stragglers", []):
        yield "ddpjob_straggler_slowdown_ratio", each["slowdown"], [str(each["rank"]), each.get("node", "")]
    if "progress" in status:
        yield from _last_values(status) if "completionTime" in status else _checkpoint_age(job, status)


def _last_values(status: Object) -> Iterator[_Sample]:
    """What its agents served, until they ended."""
    yield "ddpjob_step", status["progress"]["step"], []
    yield from (("ddpjob_reported", float(value), [name]) for name, value in status["progress"]["metrics"].items())
    if "lastCheckpoint" in status:
        yield "ddpjob_checkpoint_step", status["lastCheckpoint"]["step"], []


def _checkpoint_age(job: Object, status: Object) -> Iterator[_Sample]:
    if (active_since := status["clock"].get("activeSince")) is None or status.get("recovery", {}).get("onlyWatched"):
        return
    moments = [active_since, status.get("startTime"), status.get("lastCheckpointTime")]
    since = max(parse_time(moment) for moment in moments if moment)
    yield "ddpjob_checkpoint_age_seconds", (datetime.now(timezone.utc) - since).total_seconds(), []
    yield "ddpjob_checkpoint_interval_seconds", job["spec"]["checkpoint"]["everySeconds"], []
