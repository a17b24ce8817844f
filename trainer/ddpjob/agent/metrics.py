"""Serves a node's Prometheus metrics at /metrics. The agent does this, so that they stay up while workers restart."""

import collections
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ddpjob.agent.attempt import Attempt
from ddpjob.agent.watch.worker import JoinedWorker
from ddpjob.wire.counters import Part
from ddpjob.wire.protocol import AgentConfig, Checkpoint


@dataclass(frozen=True)
class Totals:
    """What must not fall when workers restart."""

    samples: int = 0
    data_seconds: Mapping[int, float] = field(default_factory=dict)

    def plus(self, joined: Iterable[JoinedWorker]) -> "Totals":
        samples, data_seconds = self.samples, collections.defaultdict(float, self.data_seconds)
        for worker in joined:
            samples += worker.counters.samples_done
            data_seconds[worker.rank] += worker.counters.seconds(Part.DATA)
        return Totals(samples, data_seconds)


@dataclass(frozen=True)
class Readings:
    attempt: Attempt
    earlier: Totals
    checkpoint: Checkpoint | None


class _NodeCollector(Collector):
    def __init__(self, job: str, read: Callable[[], Readings]) -> None:
        self._job = job
        self._read = read

    def collect(self) -> Iterator[Metric]:
        now = self._read()
        workers, joined = now.attempt.workers.copy(), now.attempt.joined.copy()
        totals = now.earlier.plus([*now.attempt.formerly_joined, *joined.values()])
        up = {rank: float(worker.alive) for rank, worker in workers.items()}
        yield self._family("ddpjob_worker_up", "1 while the rank's process runs.", up, "rank")
        yield self._family("ddpjob_samples_total", "Samples that this node has trained on.", totals.samples)
        yield self._family(
            "ddpjob_data_wait_seconds_total", "Time spent waiting for the training loader.", totals.data_seconds, "rank"
        )
        if (progress := now.attempt.progress) is not None:
            yield self._family("ddpjob_step", "Finished steps.", progress.step)
            yield self._family("ddpjob_reported", "The last value given to run.report.", progress.metrics, "name")
        if now.checkpoint is not None:
            yield self._family("ddpjob_checkpoint_step", "The step that this node last committed.", now.checkpoint.step)
        yield from self._of_workers(joined)

    def _of_workers(self, joined: dict[int, JoinedWorker]) -> Iterator[Metric]:
        steps = {rank: seconds for rank, each in joined.items() if (seconds := each.pace.step_seconds)}
        yield self._family("ddpjob_step_duration_seconds", "The mean time of the recent steps.", steps, "rank")
        own = {rank: own_time.usual for rank, each in joined.items() if (own_time := each.pace.own_time)}
        yield self._family("ddpjob_own_time_seconds", "A step's time without waiting for other ranks.", own, "rank")
        memory = {rank: each.counters.gpu_memory for rank, each in joined.items() if each.counters.gpu_memory}
        yield self._family("ddpjob_gpu_memory_bytes", "GPU memory that PyTorch holds.", memory, "rank")
        all_counters = [each.counters for each in joined.values()]
        if stall := max((counters.last_stall for counters in all_counters), default=0):
            yield self._family("ddpjob_snapshot_stall_seconds", "The pause for the last snapshot.", stall / 1e9)
        if any(counters.steps_done for counters in all_counters):
            idle = min(counters.idle_seconds for counters in all_counters)
            yield self._family("ddpjob_idle_seconds", "Time since a worker of this node made progress.", idle)

    def _family(
        self, name: str, meaning: str, values: float | Mapping[int, float] | Mapping[str, float], label: str = ""
    ) -> Metric:
        kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
        family = kind(name, meaning, labels=["ddpjob", label] if label else ["ddpjob"])
        if isinstance(values, Mapping):
            for key, value in values.items():
                family.add_metric([self._job, str(key)], value)
        else:
            family.add_metric([self._job], values)
        return family


def serve(config: AgentConfig, address: str, read: Callable[[], Readings]) -> None:
    registry = CollectorRegistry()
    registry.register(_NodeCollector(config.job, read))
    everywhere = "::" if ":" in address else "0.0.0.0"
    start_http_server(config.metrics_port, config.metrics_host or everywhere, registry)
