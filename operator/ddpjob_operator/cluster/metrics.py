"""The operator's /metrics."""

import collections
import typing
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Histogram, ProcessCollector, disable_created_metrics
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ddpjob_operator.cluster.cache import Cache
from ddpjob_operator.spec.status import Phase


class Metrics(Collector):
    def __init__(self, jobs: Cache) -> None:
        self._jobs = jobs
        disable_created_metrics()
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        self.reconcile_seconds = Histogram(
            "ddpjob_reconcile_duration_seconds", "Time of one pass over a job.", registry=self.registry
        )

    def collect(self) -> Iterator[Metric]:
        jobs = list(self._jobs.by_uid.values())
        counts = collections.Counter(job.get("status", {}).get("phase", "Pending") for job in jobs)
        gauge = GaugeMetricFamily("ddpjob_jobs", "Jobs by phase.", labels=["phase"])
        for phase in typing.get_args(Phase):
            gauge.add_metric([phase], counts[phase])
        yield gauge
