"""`Draft`: a Kubeflow job halfway through its conversion.

The readers of PyTorchJobs and of TrainJobs both produce one, and `writing.py` turns it into a DDPJob.
"""

from dataclasses import dataclass, field

from ddpjob_operator.convert.fields import Fields
from ddpjob_operator.convert.pod import Pod
from ddpjob_operator.convert.program import Program
from ddpjob_operator.spec.job import MAX_NODES, MAX_WORKERS
from ddpjob_operator.spec.kubernetes import Object

WORKER_WORDS = ("auto", "cpu", "gpu")


@dataclass
class Draft:
    pod: Pod
    program: Program
    nodes: int
    min_nodes: int | None = None
    # A number, or one of WORKER_WORDS.
    workers: int | str = "auto"
    # Kubeflow's Trainer counts a pod's CPUs for `auto`. A PyTorchJob leaves it to torchrun, which counts the machine's.
    counts_pod_cpus: bool = False
    # Kubeflow restarts on several levels, each with a limit of its own.
    restart_limits: dict[str, int] = field(default_factory=dict)
    restarts_by_default: bool = True
    fatal_exit_codes: list[int] = field(default_factory=list)
    gang: str = ""
    volcano_queue: str | None = None
    # The size of the gang, and where it was given.
    gang_size: tuple[int, Fields] | None = None
    # Fields of the DDPJob's spec that need no more thought.
    settled: Object = field(default_factory=dict)

    def limit_restarts(self, name: str, limit: int | None) -> None:
        if limit is not None:
            self.restart_limits[name] = limit

    def stretch(self, least: int | None, most: int | None, written: Fields) -> None:
        """Makes the job elastic. One bound alone stands for both, as in Kubeflow."""
        least, most = least or most or self.nodes, most or least or self.nodes
        if not least <= most <= MAX_NODES:
            raise written.problem(f"asks for {least} to {most} nodes: give a rising range that ends by {MAX_NODES}")
        if not least <= self.nodes <= most:
            given, self.nodes = self.nodes, min(max(self.nodes, least), most)
            written.note(f"allows {least} to {most} nodes, so the job has {self.nodes} and not {given}")
        if most > self.nodes:
            written.note(f"the job has {self.nodes} nodes, and does not grow to {most} by itself: use kubectl scale")
        self.min_nodes = least


def parse_workers(value: object, written: Fields, *below: str) -> int | str:
    if isinstance(value, str) and value in WORKER_WORDS:
        return value
    if (count := parse_count(value)) is None or not 1 <= count <= MAX_WORKERS:
        fix = f"give auto, cpu, gpu or a number from 1 to {MAX_WORKERS}"
        raise written.problem(f"{value!r} is not a number of workers for a node: {fix}", *below)
    return count


def take_workers(fields: Fields, key: str) -> int | str | None:
    fields.asked.add((*fields.path, key))
    value = fields.remaining.pop(key, None)
    return None if value is None else parse_workers(value, fields, key)


def parse_count(value: object) -> int | None:
    text = str(value)
    return int(text) if text.isdecimal() and len(text) < 10 else None
