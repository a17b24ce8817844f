"""Checks a DDPJob without a cluster, in the words that the API server would use."""

import difflib
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from ddpjob_operator.spec import crd, job
from ddpjob_operator.spec.documents import FieldPath, InvalidJob, objects_in, read_documents
from ddpjob_operator.spec.job import JobSpec

_NAME = re.compile(r"[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*")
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


def read_manifest(data: bytes, origin: str) -> Manifest:
    """The one DDPJob in a file. Objects of other kinds are passed over."""
    objects = [found for document in read_documents(data, origin) for found in objects_in(document)]
    jobs = [found for found in objects if found.content.get("kind") == job.KIND]
    if len(jobs) != 1:
        kinds = ", ".join(sorted({str(found.content.get("kind", "one without a kind")) for found in objects}))
        found = f"{len(jobs)} DDPJobs" if jobs else f"no DDPJob{f', only: {kinds}' if kinds else ''}"
        raise InvalidJob(f"{origin} holds {found}. Give a file with exactly one `kind: {job.KIND}`")
    content, lines = jobs[0].content, jobs[0].lines

    def place(path: FieldPath) -> str:
        known = next(path[:length] for length in range(len(path), -1, -1) if path[:length] in lines)
        return f"{origin}:{lines[known]}: "

    metadata = content["metadata"] if isinstance(content.get("metadata"), dict) else {}
    name = metadata.get("name") or f"{metadata.get('generateName', '')}".rstrip("-")
    for key in content.keys() - {"apiVersion", "kind", "metadata", "spec", "status"}:
        raise InvalidJob(f'{place((key,))}unknown field "{key}": does it belong under spec?')
    if content.get("apiVersion") != job.API_VERSION:
        raise InvalidJob(f"{place(('apiVersion',))}apiVersion must be {job.API_VERSION}")
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        problem = "must be text of lower-case letters, digits, '-' and '.', that starts and ends with a letter or digit"
        shown = json.dumps(name, ensure_ascii=False)
        raise InvalidJob(f"{place(('metadata', 'name'))}metadata.name: Invalid value: {shown}: {problem}")
    if len(name) > job.MAX_NAME_LENGTH:
        raise InvalidJob(f"{place(('metadata', 'name'))}metadata.name: {crd.NAME_MESSAGE}")
    if content.get("spec") is None:
        raise InvalidJob(f"{place(())}spec: Required value")
    return Manifest(name, parse_spec(content["spec"], place), content["spec"])


def parse_spec(raw: Any, place: Callable[[FieldPath], str] = lambda path: "") -> JobSpec:
    try:
        spec = JobSpec.model_validate(_without_nulls(raw))
    except ValidationError as invalid:
        problems = [place(("spec", *error["loc"])) + _explain(error) for error in invalid.errors()]
        raise InvalidJob("\n".join(problems[:10])) from None
    broken = [(("spec", *filter(None, rule.field.split("."))), rule) for rule in job.RULES if not rule.holds(spec)]
    if broken:
        raise InvalidJob(
            "\n".join(f"{place(path)}{_dotted(path)}: Invalid value: {rule.message}" for path, rule in broken)
        )
    return spec


def _without_nulls(value: Any) -> Any:
    """The API server takes a field set to null as left out."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _dotted(path: FieldPath) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path).removeprefix(".")


def _explain(error: ErrorDetails) -> str:
    field, kind, context = _dotted(("spec", *error["loc"])), error["type"], error.get("ctx", {})
    value = json.dumps(error["input"], ensure_ascii=False)[:60]
    if kind == "extra_forbidden":
        return f'unknown field "{field}"{_suggestion(error["loc"])}'
    if kind == "missing":
        return f"{field}: Required value"
    if kind == "string_too_long":
        return f"{field}: Too long: may not be more than {context['max_length']} characters"
    if kind == "too_long":
        return f"{field}: Too many: {context['actual_length']}: must have at most {context['max_length']} items"
    if kind == "literal_error":
        return f"{field}: Unsupported value: {value}: supported values: {context['expected']}"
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
