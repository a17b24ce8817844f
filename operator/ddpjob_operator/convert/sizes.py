"""Works out a converted job's numbers of nodes, GPUs and workers.

In Kubeflow these may be set in three places: the job's own fields, its pod's resources, and torchrun's options.
"""

import math
import re

from ddpjob_operator.convert.draft import Draft, parse_count, parse_workers
from ddpjob_operator.convert.pod import Pod
from ddpjob_operator.spec.job import MAX_WORKERS, JobSpec
from ddpjob_operator.spec.kubernetes import Object

_GPU = re.compile(r".+/v?gpu(\.shared|-number)?|nvidia\.com/mig-.+|gpu\.intel\.com/(i915|xe)")
_CPUS = re.compile(r"([0-9]{1,9}(?:\.[0-9]*)?|\.[0-9]+)(m?)")


def apply_torchrun_options(draft: Draft) -> None:
    """They win over the job's own fields, which reach torchrun only as variables."""
    sizes, written = draft.program.sizes, draft.pod.written
    if "nproc-per-node" in sizes:
        draft.workers, draft.counts_pod_cpus = parse_workers(sizes["nproc-per-node"], written), False
    if "nnodes" in sizes:
        bounds = [parse_count(bound) for bound in sizes["nnodes"].split(":")]
        if len(bounds) > 2 or not all(bounds):
            raise written.problem(f"--nnodes is {sizes['nnodes']!r}: give a number, or a range such as 2:4")
        if len(bounds) == 2:
            draft.stretch(bounds[0], bounds[1], written)
        elif bounds[0] != draft.nodes:
            written.note(f"--nnodes={bounds[0]} left out: all the job's {draft.nodes} nodes train together")
    if "max-restarts" in sizes:
        if (limit := parse_count(sizes["max-restarts"])) is None:
            raise written.problem(f"--max-restarts is {sizes['max-restarts']!r}: give a number")
        draft.restart_limits.pop("elasticPolicy.maxRestarts", None)
        draft.limit_restarts("--max-restarts", limit or None)  # with 0, Kubeflow still restarts the pod


def take_gpus(pod: Pod) -> Object:
    """gpusPerNode and gpuResourceName, taken out of the trainer's resources."""
    resources = pod.trainer.get("resources", {})
    amounts = [resources.get(kind, {}) for kind in ("limits", "requests")]
    asked = {(name, str(each.pop(name))) for each in amounts for name in list(each) if _GPU.fullmatch(name)}
    asked = {(name, amount) for name, amount in asked if amount != "0"}
    pod.trainer["resources"] = {key: value for key, value in resources.items() if value}
    if not asked:
        for name in (name for each in amounts for name in each if "/" in name):
            pod.written.note(f"{name} stays under resources. If it is a GPU, use gpuResourceName and gpusPerNode")
        return {}
    name, amount = min(asked)
    if len(asked) > 1 or (count := parse_count(amount)) is None:
        found = " and ".join(f"{name}: {amount}" for name, amount in sorted(asked))
        raise pod.written.problem(f"asks for {found}: give one whole number of one kind of GPU")
    is_default = name == JobSpec.model_fields["gpu_resource_name"].default
    return {"gpusPerNode": count} | ({} if is_default else {"gpuResourceName": name})


def workers_per_node(draft: Draft, gpus: int) -> int:
    program, written = draft.program, draft.pod.written
    if isinstance(draft.workers, int):
        command = " ".join(program.entry.get("command", []))
        is_affected = "WORLD_SIZE" in command or not program.follows_job_size
        if draft.workers > 1 and not draft.counts_pod_cpus and is_affected:
            written.note(f"the command's WORLD_SIZE counts nodes, which Kubeflow may multiply by {draft.workers}")
        return draft.workers
    if draft.workers == "gpu" and not gpus:
        raise written.problem("has a worker for each GPU, but no GPU: add one to the resources, or give a number")
    if draft.workers != "cpu" and (gpus or not (program.follows_job_size or draft.counts_pod_cpus)):
        return gpus or 1
    workers = min(_cpus_of(draft.pod), MAX_WORKERS)
    if not draft.counts_pod_cpus:
        written.note(
            f"torchrun's `{draft.workers}` starts a worker for each CPU that it sees. "
            f"The job has {workers} for each node, going by the pod's resources: set workersPerNode for another number"
        )
    return workers


def _cpus_of(pod: Pod) -> int:
    for kind in ("requests", "limits"):
        amount = _CPUS.fullmatch(str(pod.trainer["resources"].get(kind, {}).get("cpu")))
        if amount and (cpus := math.ceil(float(amount[1]) / (1000 if amount[2] else 1))):
            return cpus
    return 1
