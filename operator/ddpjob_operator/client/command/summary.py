"""A job's status in a few words, for the live view, `describe` and the end of a run."""

from ddpjob_operator.client.command.terminal import duration
from ddpjob_operator.lifecycle.reporting import what_is_lost
from ddpjob_operator.spec.job import JobSpec
from ddpjob_operator.spec.status import Goodput, JobStatus, ProgressRecord, Straggler


def colour(status: JobStatus) -> str:
    return {"Running": "green", "Succeeded": "green", "Failed": "red"}.get(status.phase, "yellow")


def size(spec: JobSpec) -> str:
    devices = f"{spec.gpus_per_node} GPU(s) each" if spec.gpus_per_node else "CPUs"
    spares = f", and {spec.spares} spare(s)" if spec.spares else ""
    return f"{spec.nodes} node(s) x {spec.workers} worker(s) on {devices}{spares}"


def steps(progress: ProgressRecord) -> str:
    return f"{progress.step}/{progress.total_steps}" if progress.total_steps else str(progress.step)


def metrics(progress: ProgressRecord, most: int) -> list[str]:
    """The loss comes first."""
    names = sorted(progress.metrics, key=lambda name: (name != "loss", "loss" not in name))
    return [f"{name} {float(progress.metrics[name]):.4g}" for name in names[:most]]


def pace(status: JobStatus) -> list[str]:
    progress = status.progress
    if progress is None or not (rate := progress.steps_per_second) or status.phase != "Running":
        return []
    speed = f"{rate:.0f} steps/s" if rate >= 100 else f"{rate:.3g} steps/s" if rate >= 1 else f"{1 / rate:.1f} s/step"
    left = (progress.total_steps or 0) - progress.step
    return [speed, *([f"{duration(left / rate)} left"] if left > 0 else [])]


def vitals(status: JobStatus) -> list[str]:
    checkpoint = f"checkpoint {status.last_checkpoint.step}" if status.last_checkpoint else "no checkpoint written yet"
    known = [*metrics(status.progress, 1), *pace(status)] if status.progress else []
    saves = status.progress and not status.recovery.only_watched
    return [*known, f"{status.restarts} restart(s)", *([checkpoint] if saves else [])]


def goodput(time: Goodput) -> str:
    split = ", ".join(f"{name} {duration(seconds)}" for name, seconds in time.parts().items())
    return f"{time.ratio:.1%} of {duration(time.wall_seconds)}: {split}"


def straggler(slow: Straggler) -> str:
    return f"rank {slow.rank} on {slow.node or slow.pod} is {slow.slowdown - 1:.0%} slower than the median rank"


def conclusion(status: JobStatus) -> list[str]:
    step = f" at step {status.progress.step}" if status.progress else ""
    lines = [f"{status.phase if status.is_final else 'Stopped'}{step}, after {status.restarts} restart(s)"]
    if status.goodput is not None:
        lines.append(f"goodput {goodput(status.goodput)}")
    if status.last_checkpoint is not None:
        lines.append(f"last checkpoint: {status.last_checkpoint.path}")
    if status.protection == "Watched" and (status.attempt > 1 or not status.recovery.only_watched):
        lines.append(f"not exact: {status.protection_reason}")
    if status.phase != "Succeeded" and (lost := what_is_lost(status)):
        lines.append(f"not saved: {lost}")
    return lines + [f"warning: {each.message}" for each in status.conditions if each.reason == "CheckpointFailed"]
