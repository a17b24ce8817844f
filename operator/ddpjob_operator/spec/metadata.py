"""Checks an object's metadata as the API server does."""

import difflib
import json
import re
from collections.abc import Iterator
from typing import Any

from ddpjob_operator.spec.documents import FieldPath

SET_BY_SERVER = (
    *("uid", "resourceVersion", "generation", "selfLink", "managedFields"),
    *("creationTimestamp", "deletionTimestamp", "deletionGracePeriodSeconds"),
)
LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"
_FIELDS = (
    *("name", "generateName", "namespace", "labels", "annotations", "finalizers", "ownerReferences"),
    *SET_BY_SERVER,
)
_PART = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_WORD = r"[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"
SUBDOMAIN = re.compile(rf"{_PART}(\.{_PART})*")
NAMESPACE = re.compile(rf"(?=.{{1,63}}$){_PART}")
_KEY = re.compile(rf"((?=[^/]{{1,253}}/){SUBDOMAIN.pattern}/)?{_WORD}")
_WORD_RULE = "up to 63 letters, digits, '-', '_' and '.', with a letter or digit at both ends"
_MAX_ANNOTATION_BYTES = 256 * 1024


def problems_in(metadata: dict[str, Any]) -> Iterator[tuple[FieldPath, str]]:
    for field in (field for field in metadata if field not in _FIELDS):
        close = difflib.get_close_matches(field, _FIELDS, n=1)
        yield (field,), f'unknown field "metadata.{field}"' + (f': did you mean "{close[0]}"?' if close else "")
    namespace = metadata.get("namespace")
    if namespace not in (None, "") and not (isinstance(namespace, str) and NAMESPACE.fullmatch(namespace)):
        yield ("namespace",), _invalid("namespace", namespace, "must be up to 63 lower-case letters, digits and '-'")
    for field in ("labels", "annotations"):
        if isinstance(entries := metadata.get(field), dict):
            yield from _problems_of_entries(field, entries)
        elif entries is not None:
            yield (field,), _invalid(field, entries, "must be of type object")


def _problems_of_entries(field: str, entries: dict[str, Any]) -> Iterator[tuple[FieldPath, str]]:
    for key, value in entries.items():
        if not _KEY.fullmatch(key if field == "labels" else key.lower()):
            yield (field, key), _invalid(field, key, f"a key is {_WORD_RULE}, and may follow a prefix as in a.com/")
        elif not isinstance(value, str | None):
            yield (field, key), _invalid(f"{field}.{key}", value, "must be of type string: put it in quotes")
        elif field == "labels" and value and not re.fullmatch(_WORD, value):
            yield (field, key), _invalid(f"{field}.{key}", value, f"a label's value is {_WORD_RULE}")
    size = sum(len(f"{key}{value}".encode()) for key, value in entries.items())
    if field == "annotations" and size > _MAX_ANNOTATION_BYTES:
        yield (field,), f"metadata.annotations: Too long: may not be more than {_MAX_ANNOTATION_BYTES} bytes"


def _invalid(field: str, value: Any, rule: str) -> str:
    return f"metadata.{field}: Invalid value: {json.dumps(value, ensure_ascii=False)[:60]}: {rule}"
