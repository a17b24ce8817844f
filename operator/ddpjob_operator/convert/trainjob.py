"""Reads a TrainJob of Kubeflow's Trainer into a `Draft`, with its settings laid over those of the runtime it names."""

from ddpjob_operator.convert.draft import Draft, take_workers
from ddpjob_operator.convert.fields import Fields
from ddpjob_operator.convert.pod import Pod, check_container, pod_of, read_pod
from ddpjob_operator.convert.program import read_program
from ddpjob_operator.spec.documents import Document
from ddpjob_operator.spec.job import MAX_NODES

RUNTIME_KINDS = ("ClusterTrainingRuntime", "TrainingRuntime")
_NODE = "node"
_CONTAINER_FIELDS = ("image", "command", "args", "env")
_STEP_LABEL = "trainer.kubeflow.org/trainjob-ancestor-step"
_CONTROLLER = "trainer.kubeflow.org/trainjob-controller"
_OTHER_JOB = "a DDPJob has only the pods that train. Do this in an init container, or before the job"


def find_runtime(spec: Fields, namespace: str | None, objects: list[Document]) -> Document | None:
    reference = spec.section("runtimeRef")
    name = reference.require("name", str, "name the job's runtime")
    kind = reference.take("kind", str) or RUNTIME_KINDS[0]
    reference.discard("name", "apiGroup")
    for found in objects:
        metadata = found.content.get("metadata")
        if found.content["kind"] == kind in RUNTIME_KINDS and isinstance(metadata, dict):
            is_near = namespace is None or metadata.get("namespace") in (None, namespace)
            if is_near and metadata.get("name") == name:
                return found
    reference.note(
        f"the {kind} {name} is not in this file, so what it sets was not seen: an image, a command, a size, "
        f"volumes, a gang. Add the output of `kubectl get {kind.lower()} {name} -o yaml` after a --- line"
    )
    return None


def read_trainjob(spec: Fields, runtime: Fields | None, entrypoint: list[str] | None) -> Draft:
    """`runtime` is the runtime's spec."""
    trainer = spec.section("trainer")
    pod, job_name = (pod_of({}, trainer), _NODE) if runtime is None else _read_runtime_pod(runtime)
    for patch in _read_patches(spec, job_name):
        pod = pod.overlaid(patch)
    check_container(trainer, "resourcesPerNode")
    own = {key: trainer.remaining.pop(key) for key in list(trainer.remaining) if key in _CONTAINER_FIELDS}
    pod = pod.overlaid(pod_of(own, trainer))
    if resources := trainer.take("resourcesPerNode", dict):
        pod.trainer["resources"] = resources
    if pod.trainer.get("command") == ["tune", "run"]:
        raise pod.written.problem("Kubeflow itself picks the recipe for `tune run`: write the whole command instead")
    for key in ("labels", "annotations"):
        pod.metadata[key] |= spec.take_labels(key)

    nodes, workers = trainer.count("numNodes", 1, MAX_NODES), take_workers(trainer, "numProcPerNode")
    draft = Draft(pod, read_program(pod, entrypoint), nodes or 0, workers=workers or "auto", counts_pod_cpus=True)
    if runtime is not None:
        _read_runtime_policies(runtime, draft, has_own_workers=workers is not None)
    draft.nodes = draft.nodes or 1
    if deadline := spec.count("activeDeadlineSeconds"):
        draft.settled["activeDeadlineSeconds"] = deadline
    if spec.take("suspend", bool):
        draft.settled["suspend"] = True
    spec.drop("managedBy", "the ddpjob operator runs the job, in the cluster where it is applied", _CONTROLLER)
    initializer = spec.section("initializer")
    for key in ("dataset", "model"):
        initializer.drop(key, _OTHER_JOB)
    return draft


def _read_runtime_pod(runtime: Fields) -> tuple[Pod, str]:
    """And the name of the replicated job that trains."""
    policy = runtime.section("mlPolicy")
    for other in sorted(policy.remaining.keys() & {"mpi", "flux", "jax", "xgboost"}):
        raise policy.problem("a DDPJob starts its workers as torchrun does: use a torch runtime", other)
    job_set = runtime.section("template").section("spec")
    jobs = job_set.sections("replicatedJobs")
    labelled = [job for job in jobs if _labels(job).peek(_STEP_LABEL, str) == "trainer"]
    trains = next(iter(labelled or [job for job in jobs if job.peek("name", str) == _NODE]), None)
    if trains is None:
        raise job_set.problem(f"has no job that trains: label one {_STEP_LABEL}: trainer", "replicatedJobs")
    for job in jobs:
        if job is not trains:
            job.note(f"{job.take_rest().get('name')} left out: {_OTHER_JOB}")
    _labels(trains).discard(_STEP_LABEL)
    trains.drop("replicas", "Kubeflow too runs one, of numNodes pods", default=1)
    trains.drop("groupName", "a DDPJob has one group of pods", default="default")
    trains.discard("dependsOn")  # on the jobs that were just named
    pod = _read_job_pod(trains, is_patch=False)
    pod.spec.pop("restartPolicy", None)
    return pod, trains.take("name", str) or _NODE


def _labels(job: Fields) -> Fields:
    return job.section("template").section("metadata").section("labels")


def _read_job_pod(job: Fields, is_patch: bool) -> Pod:
    template = job.section("template").section("spec").section("template")
    return read_pod(template.section("metadata"), template.section("spec"), _NODE, is_patch)


def _read_patches(spec: Fields, job_name: str) -> list[Pod]:
    """Trainer 2.0, 2.1 and 2.2 each spell them differently. Those for other jobs stay, as leftovers."""
    patches = []
    for key in ("podSpecOverrides", "podTemplateOverrides"):
        for override in spec.sections(key):
            if job_name in [target.peek("name", str) for target in override.sections("targetJobs")]:
                override.discard("targetJobs")
                pod_spec = override if key == "podSpecOverrides" else override.section("spec")
                patches.append(read_pod(override.section("metadata"), pod_spec, _NODE, is_patch=True))
    for patch in spec.sections("runtimePatches"):
        patch.discard("manager", "time")
        for job in patch.section("trainingRuntimeSpec").section("template").section("spec").sections("replicatedJobs"):
            if job.peek("name", str) == job_name:
                job.discard("name")
                patches.append(_read_job_pod(job, is_patch=True))
    return patches


def _read_runtime_policies(runtime: Fields, draft: Draft, has_own_workers: bool) -> None:
    policy = runtime.section("mlPolicy")
    torch = policy.section("torch")
    nodes, workers = policy.count("numNodes", 1, MAX_NODES), take_workers(torch, "numProcPerNode")
    if workers and not has_own_workers:
        draft.workers = workers
    elastic = torch.section("elasticPolicy")
    least, most = elastic.count("minNodes", 1), elastic.count("maxNodes", 1)
    draft.nodes = draft.nodes or most or least or nodes or 1
    draft.stretch(least, most, elastic)
    draft.limit_restarts("elasticPolicy.maxRestarts", elastic.count("maxRestarts"))

    job_set = runtime.section("template").section("spec")
    draft.limit_restarts("failurePolicy.maxRestarts", job_set.section("failurePolicy").count("maxRestarts"))
    for job in job_set.sections("replicatedJobs"):
        draft.limit_restarts("backoffLimit", job.section("template").section("spec").count("backoffLimit"))
    if (ttl := job_set.count("ttlSecondsAfterFinished")) is not None:
        draft.settled["ttlSecondsAfterFinished"] = ttl
    gangs = runtime.section("podGroupPolicy")
    for gang in ("coscheduling", "volcano"):
        if gangs.peek(gang, dict) is not None:
            draft.gang = gang
    gangs.section("coscheduling").drop("scheduleTimeoutSeconds", "the scheduler's own timeout holds", default=60)
