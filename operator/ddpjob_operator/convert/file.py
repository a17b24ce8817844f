"""Converts the jobs in a file, and passes its other objects through."""

from dataclasses import dataclass

from ddpjob_operator.convert.fields import Fields
from ddpjob_operator.convert.pytorchjob import read_pytorchjob
from ddpjob_operator.convert.traces import note_traces
from ddpjob_operator.convert.trainjob import find_runtime, read_trainjob
from ddpjob_operator.convert.writing import write_ddpjob
from ddpjob_operator.errors import InvalidJob
from ddpjob_operator.spec.documents import Document, objects_in, read_documents
from ddpjob_operator.spec.dump import dump_yaml
from ddpjob_operator.spec.kubernetes import Object
from ddpjob_operator.spec.metadata import LAST_APPLIED, SET_BY_SERVER

_VERSIONS = {"PyTorchJob": "kubeflow.org/v1", "TrainJob": "trainer.kubeflow.org/v1alpha1"}


@dataclass(frozen=True)
class Conversion:
    yaml: str
    # One line each.
    notes: list[str]


def convert(data: bytes, origin: str, entrypoint: list[str] | None = None) -> Conversion:
    """`entrypoint` is the image's, for a container without a command. Raises InvalidJob."""
    objects = _read_objects(data, origin)
    notes: list[str] = []
    problems = []
    converted: dict[int, Object] = {}
    used_runtimes: list[Document] = []
    for index, found in enumerate(objects):
        if found.content["kind"] in _VERSIONS:
            try:
                converted[index] = _convert_job(Fields.of(found, origin, notes), objects, used_runtimes, entrypoint)
            except InvalidJob as problem:
                problems.append(str(problem))
    if problems:
        raise InvalidJob("\n".join(dict.fromkeys(problems)))
    if not converted:
        kinds = ", ".join(sorted({repr(found.content["kind"])[1:-1] for found in objects}))
        raise InvalidJob(f"{origin} holds no PyTorchJob or TrainJob{f', only: {kinds}' if kinds else ''}")

    names = [job["metadata"]["name"] for job in converted.values() if "name" in job["metadata"]]
    output = []
    for index, found in enumerate(objects):
        if not any(found is runtime for runtime in used_runtimes):
            written = Fields.of(found, origin, notes)
            output.append(converted.get(index) or _pass_through(written))
            note_traces(output[-1], names, written)
    return Conversion(dump_yaml(output), list(dict.fromkeys(notes)))


def _read_objects(data: bytes, origin: str) -> list[Document]:
    objects = []
    for document in read_documents(data, origin):
        if document.content is None:
            continue
        found = objects_in(document)
        if not isinstance(document.content, dict):
            raise InvalidJob(f"{origin}:{document.lines[()]}: this is not a Kubernetes object: give one with a `kind`")
        if found != [document]:  # a List, in which objects_in passes over what is no object
            Fields.of(document, origin, []).peek_list("items", dict)
        objects += found
    for each in objects:
        Fields.of(each, origin, []).require("kind", str, "say what this object is, as in `kind: PyTorchJob`")
    return objects


def _convert_job(
    job: Fields, objects: list[Document], used_runtimes: list[Document], entrypoint: list[str] | None
) -> Object:
    kind = job.remaining.pop("kind")
    if not (job.take("apiVersion", str) or "").partition("/")[0].endswith("kubeflow.org"):
        raise job.problem(f"must be {_VERSIONS[kind]}", "apiVersion")
    job.discard("status")
    metadata = _take_metadata(job.section("metadata"))
    job.require("spec", dict, f"say what the {kind} runs")
    spec, runtime = job.section("spec"), None
    if kind == "PyTorchJob":
        draft = read_pytorchjob(spec, entrypoint)
    else:
        if (found := find_runtime(spec, metadata["namespace"], objects)) is not None:
            used_runtimes.append(found)
            runtime = Fields.of(found, job.origin, job.notes)
            runtime.discard("apiVersion", "kind", "metadata", "status")
        draft = read_trainjob(spec, runtime and runtime.section("spec"), entrypoint)
    ddpjob = write_ddpjob(draft, metadata, job)
    for source in filter(None, (job, runtime)):
        source.note_leftovers()
    return ddpjob


def _take_metadata(metadata: Fields) -> Object:
    metadata.discard(*SET_BY_SERVER)
    name, prefix = metadata.take("name", str), metadata.take("generateName", str)
    if not (name or prefix):
        raise metadata.problem("is missing: give the job a name", "name")
    annotations = metadata.take_labels("annotations")
    annotations.pop(LAST_APPLIED, None)
    return {
        **({"name": name} if name else {"generateName": prefix}),
        "namespace": metadata.take("namespace", str),
        "labels": metadata.take_labels("labels"),
        "annotations": annotations,
    }


def _pass_through(written: Fields) -> Object:
    """As it was written, less what would keep it from being applied again."""
    content = {key: value for key, value in written.document.content.items() if key != "status"}
    if "kubeflow.org/" in str(content.get("apiVersion")):
        written.note(f"this {content['kind']} is passed through as it is, and still needs Kubeflow")
    if isinstance(content.get("metadata"), dict):
        metadata = {key: value for key, value in content["metadata"].items() if key not in SET_BY_SERVER}
        if isinstance(metadata.get("annotations"), dict):
            metadata["annotations"] = {
                key: text for key, text in metadata["annotations"].items() if key != LAST_APPLIED
            }
        content["metadata"] = metadata
    return content
