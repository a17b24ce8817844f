"""The agent's /metrics."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ddpjob.protocol import AgentConfig, Checkpoint, Progress


@dataclass(frozen=True)
class Readings:
    workers_up: dict[int, bool]
    progress: Progress | None
    samples: int
    checkpoint: Checkpoint | None


class _NodeCollector(Collector):
    def __init__(self, job: str, read: Callable[[], Readings]) -> None:
        self._job = job
        self._read = read

    def collect(self) -> Iterator[Metric]:
        now = self._read()
        up = {str(rank): float(alive) for rank, alive in now.workers_up.items()}
        yield self._by("rank", "ddpjob_worker_up", "1 while the rank's process runs.", up)
        samples = CounterMetricFamily("ddpjob_samples", "Samples that this node has trained on.", labels=["ddpjob"])
        samples.add_metric([self._job], now.samples)
        yield samples
        if now.progress is not None:
            yield self._single("ddpjob_step", "Finished steps.", now.progress.step)
            yield self._by("name", "ddpjob_reported", "The last value given to run.report.", now.progress.metrics)
        if now.checkpoint is not None:
            yield self._single("ddpjob_checkpoint_step", "The step that this node last committed.", now.checkpoint.step)

    def _single(self, name: str, description: str, value: float) -> Metric:
        gauge = GaugeMetricFamily(name, description, labels=["ddpjob"])
        gauge.add_metric([self._job], value)
        return gauge

    def _by(self, label: str, name: str, description: str, values: dict[str, float]) -> Metric:
        gauge = GaugeMetricFamily(name, description, labels=["ddpjob", label])
        for key, value in values.items():
            gauge.add_metric([self._job, key], value)
        return gauge


def serve(config: AgentConfig, address: str, read: Callable[[], Readings]) -> None:
    registry = CollectorRegistry()
    registry.register(_NodeCollector(config.job, read))
    everywhere = "::" if ":" in address else "0.0.0.0"
    start_http_server(config.metrics_port, config.metrics_host or everywhere, registry)
