"""Reads and validates a DDPJob manifest without a cluster, and words each problem as the API server would."""

import difflib
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from ddpjob_operator.errors import InvalidJob
from ddpjob_operator.spec import crd, job
from ddpjob_operator.spec.documents import Document, FieldPath, dotted, objects_in, read_documents, without_nulls
from ddpjob_operator.spec.job import JobSpec
from ddpjob_operator.spec.metadata import SUBDOMAIN, problems_in

_TOP_FIELDS = ("apiVersion", "kind", "metadata", "spec", "status")
_TYPES = {"int": "integer", "string": "string", "bool": "boolean", "list": "array", "dict": "object", "model": "object"}
_BOUNDS = {
    "greater_than_equal": "should be greater than or equal to {ge}",
    "less_than_equal": "should be less than or equal to {le}",
    "string_too_short": "should be at least {min_length} chars long",
    "string_pattern_mismatch": "should match '{pattern}'",
    "too_short": "should have at least {min_length} items",
}


@dataclass(frozen=True)
class Manifest:
    name: str
    spec: JobSpec
    # As written, for the command line to add to.
    raw_spec: dict[str, Any]
    metadata: dict[str, Any]
    # Of the other objects in its file.
    other_kinds: list[str]


def read_manifest(data: bytes, origin: str, checks_metadata: bool = False) -> Manifest:
    """The one DDPJob in a file. Objects of other kinds are passed over. Only a cluster reads labels and the like."""
    jobs, other_kinds = _jobs_in(data, origin)
    if len(jobs) > 1:
        raise InvalidJob(f"{origin} holds {len(jobs)} DDPJobs. Give a file with exactly one `kind: {job.KIND}`")
    return _checked(jobs[0], origin, other_kinds, checks_metadata)


def read_manifests(data: bytes, origin: str) -> list[Manifest]:
    """Every DDPJob in a file, checked as a cluster would."""
    jobs, other_kinds = _jobs_in(data, origin)
    manifests, problems = [], []
    for found in jobs:
        try:
            manifests.append(_checked(found, origin, other_kinds, checks_metadata=True))
        except InvalidJob as problem:
            problems.append(str(problem))
    if problems:
        raise InvalidJob("\n".join(problems))
    return manifests


def check_name(name: object, place: str = "") -> None:
    if not isinstance(name, str) or not SUBDOMAIN.fullmatch(name):
        problem = "must be text of lower-case letters, digits, '-' and '.', that starts and ends with a letter or digit"
        raise InvalidJob(f"{place}metadata.name: Invalid value: {json.dumps(name, ensure_ascii=False)}: {problem}")
    if len(name) > job.MAX_NAME_LENGTH:
        raise InvalidJob(f"{place}metadata.name: {crd.NAME_MESSAGE}")


def _jobs_in(data: bytes, origin: str) -> tuple[list[Document], list[str]]:
    objects = [found for document in read_documents(data, origin) for found in objects_in(document)]
    jobs = [found for found in objects if found.content.get("kind") == job.KIND]
    kinds = sorted({str(found.content.get("kind", "one without a kind")) for found in objects} - {job.KIND})
    if not jobs:
        is_convertible = {"PyTorchJob", "TrainJob"} & {*kinds}
        fix = "Use `ddpjob convert` first" if is_convertible else f"Give a file with `kind: {job.KIND}`"
        raise InvalidJob(f"{origin} holds no DDPJob{', only: ' * bool(kinds)}{', '.join(kinds)}. {fix}")
    return jobs, kinds


def _checked(found: Document, origin: str, other_kinds: list[str], checks_metadata: bool) -> Manifest:
    content = found.content

    def place(path: FieldPath) -> str:
        return f"{origin}:{found.line_of(path)}: "

    for key in (key for key in content if key not in _TOP_FIELDS):
        close = difflib.get_close_matches(key, _TOP_FIELDS, n=1, cutoff=0.7)
        fix = f'did you mean "{close[0]}"?' if close else "does it belong under spec?"
        raise InvalidJob(f'{place((key,))}unknown field "{key}": {fix}')
    if content.get("apiVersion") != job.API_VERSION:
        raise InvalidJob(f"{place(('apiVersion',))}apiVersion must be {job.API_VERSION}")
    metadata = content["metadata"] if isinstance(content.get("metadata"), dict) else {}
    if checks_metadata and (problems := [place(("metadata", *path)) + text for path, text in problems_in(metadata)]):
        raise InvalidJob("\n".join(problems[:10]))
    # The API server cuts a generateName to leave room for its suffix.
    name = metadata.get("name") or f"{metadata.get('generateName') or ''}"[: job.MAX_NAME_LENGTH - 5].rstrip("-")
    check_name(name, place(("metadata", "name")))
    if content.get("spec") is None:
        raise InvalidJob(f"{place(())}spec: Required value")
    return Manifest(name, parse_spec(content["spec"], place), without_nulls(content["spec"]), metadata, other_kinds)


def parse_spec(raw: Any, place: Callable[[FieldPath], str] = lambda path: "") -> JobSpec:
    try:
        spec = JobSpec.model_validate(without_nulls(raw))
    except ValidationError as invalid:
        problems = [place(("spec", *error["loc"])) + _explain(error) for error in invalid.errors()]
        raise InvalidJob("\n".join(problems[:10])) from None
    broken = [(("spec", *filter(None, rule.field.split("."))), rule) for rule in job.RULES if not rule.holds(spec)]
    if broken:
        raise InvalidJob(
            "\n".join(f"{place(path)}{dotted(path)}: Invalid value: {rule.message}" for path, rule in broken)
        )
    return spec


def _explain(error: ErrorDetails) -> str:
    field, kind, context = dotted(("spec", *error["loc"])), error["type"], error.get("ctx", {})
    value = json.dumps(error["input"], ensure_ascii=False, default=repr)[:60]
    if kind == "extra_forbidden":
        return f'unknown field "{field}"{_suggestion(error["loc"])}'
    if kind == "missing":
        return f"{field}: Required value"
    if kind == "string_too_long":
        return f"{field}: Too long: may not be more than {context['max_length']} characters"
    if kind == "too_long":
        return f"{field}: Too many: {context['actual_length']}: must have at most {context['max_length']} items"
    if kind == "literal_error":
        is_bare_off = error["input"] is False and "'off'" in context["expected"]
        fix = ": put off in quotes, or YAML reads it as false" if is_bare_off else ""
        return f"{field}: Unsupported value: {value}: supported values: {context['expected']}{fix}"
    if kind in _BOUNDS:
        return f"{field}: Invalid value: {value}: {field} in body {_BOUNDS[kind].format(**context)}"
    if (wanted := _TYPES.get(kind.removesuffix("_type"))) is None:
        return f"{field}: Invalid value: {value}: {error['msg']}"
    fix = ": put it in quotes" if wanted == "string" and isinstance(error["input"], int | float) else ""
    return f"{field}: Invalid value: {value}: {field} in body must be of type {wanted}{fix}"


def _suggestion(location: FieldPath) -> str:
    schema = crd.schema_of(JobSpec)
    for part in location[:-1]:
        schema = schema["items"] if isinstance(part, int) else schema["properties"][part]
    close = difflib.get_close_matches(str(location[-1]), schema["properties"], n=1)
    return f': did you mean "{close[0]}"?' if close else f": the fields here are {', '.join(schema['properties'])}"
