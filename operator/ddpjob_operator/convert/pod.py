"""Checks a Kubeflow pod template, and gives it the shape of a DDPJob's: the trainer first, and under that name."""

from dataclasses import dataclass
from typing import cast

from ddpjob_operator.cluster.template import BadTemplate, merge
from ddpjob_operator.convert.fields import Fields
from ddpjob_operator.spec.job import TRAINER
from ddpjob_operator.spec.kubernetes import Object

_KUBEFLOW_PORT = {"name": "pytorchjob-port", "containerPort": 23456, "protocol": "TCP"}


@dataclass(frozen=True)
class Pod:
    template: Object
    # Where the user wrote the trainer's container, for notes and problems.
    written: Fields

    @property
    def metadata(self) -> Object:
        return cast(Object, self.template["metadata"])

    @property
    def spec(self) -> Object:
        return cast(Object, self.template["spec"])

    @property
    def trainer(self) -> Object:
        return cast(Object, self.spec["containers"][0])

    def overlaid(self, patch: "Pod") -> "Pod":
        try:
            template = merge(self.template, patch.template, "the pod")
        except BadTemplate as error:
            raise patch.written.problem(f"does not fit the runtime: {error}") from None
        except (KeyError, TypeError):  # merge trusts its base, which here is the user's too
            raise patch.written.problem("does not fit the runtime, where a list's items lack their name") from None
        return Pod(template, patch.written if patch.trainer.keys() & {"command", "args"} else self.written)


def pod_of(trainer: Object, written: Fields) -> Pod:
    metadata: Object = {"labels": {}, "annotations": {}}
    return Pod({"metadata": metadata, "spec": {"containers": [{**trainer, "name": TRAINER}]}}, written)


def read_pod(metadata: Fields, spec: Fields, trainer_name: str, is_patch: bool = False) -> Pod:
    containers = spec.sections("containers")
    for container in (*containers, *spec.sections("initContainers")):
        check_container(container)
        container.require("name", str, "give the container a name")
    for volume in spec.sections("volumes"):
        volume.require("name", str, "give the volume a name")
    for key in ("schedulerName", "restartPolicy", "priorityClassName"):
        spec.peek(key, str)

    trainer = next((each for each in containers if each.remaining["name"] == trainer_name), None)
    if trainer is None and not is_patch:
        if len(containers) != 1:
            raise spec.problem(f"has no container named {trainer_name}: give the one that trains that name")
        trainer = containers[0]
    others = [each for each in containers if each is not trainer]
    for other in others:
        if other.remaining["name"] == TRAINER:
            raise other.problem(f"a DDPJob keeps the name {TRAINER} for the container that trains: rename this one")

    if trainer is None:
        pod = pod_of({}, spec)
    else:
        _drop_kubeflow_port(trainer)
        pod = pod_of(trainer.take_rest(), trainer)
    pod.spec["containers"] += [other.take_rest() for other in others]
    spec.discard("containers")
    pod.spec.update(spec.take_rest())
    pod.metadata.update(labels=metadata.take_labels("labels"), annotations=metadata.take_labels("annotations"))
    return pod


def check_container(container: Fields, resources_key: str = "resources") -> None:
    """The parts that the conversion reads. The rest is the API server's to judge."""
    container.peek("image", str)
    for key in ("command", "args"):
        container.peek_list(key, str)
    for variable in container.sections("env"):
        variable.require("name", str, "give the variable a name")
        variable.peek("value", str)
        variable.peek("valueFrom", dict)
    for mount in container.sections("volumeMounts"):
        mount.require("mountPath", str, "say where the volume goes")
    for port in container.sections("ports"):
        port.require("containerPort", int, "give the port a number")
    for key in ("limits", "requests"):
        container.section(resources_key).peek(key, dict)
    # Kubernetes takes an empty value as none, and an overlay must not replace anything with it.
    container.discard(*(key for key, value in container.remaining.items() if value in ("", [], {})))


def _drop_kubeflow_port(trainer: Fields) -> None:
    kept = []
    for port in trainer.sections("ports"):
        if port.remaining.get("name") == "metrics":
            port.drop("name", "a DDPJob's pod has its own port of that name")
        if port.remaining.get("name") != _KUBEFLOW_PORT["name"]:
            kept.append(port.remaining)
        elif _KUBEFLOW_PORT | port.remaining != _KUBEFLOW_PORT:
            port.note("left out: each attempt picks its own port, and puts it in MASTER_PORT")
    trainer.discard("ports")
    if kept:
        trainer.remaining["ports"] = kept
