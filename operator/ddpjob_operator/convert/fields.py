"""Tracks which fields of a Kubeflow object have been converted.

The converter removes each field from a copy of the object as it maps it. What remains has no equivalent in a DDPJob,
and is reported with its line number, so that nothing is dropped unnoticed.
"""

import difflib
import json
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from ddpjob_operator.errors import InvalidJob
from ddpjob_operator.spec.documents import Document, FieldPath, dotted, without_nulls
from ddpjob_operator.spec.kubernetes import Object

_T = TypeVar("_T")
_TYPE_NAMES = {str: "text", int: "a whole number", bool: "true or false", list: "a list", dict: "a mapping"}


def leaves(value: Any, path: FieldPath = ()) -> Iterator[tuple[FieldPath, Any]]:
    """An empty mapping or list is a leaf too."""
    if isinstance(value, dict | list) and value:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, (*path, key))
    else:
        yield path, value


@dataclass(frozen=True)
class Fields:
    """One mapping of the object. All its sections share `notes` and `asked`."""

    origin: str
    document: Document
    notes: list[str]
    remaining: Object
    path: FieldPath = ()
    asked: set[FieldPath] = field(default_factory=set)

    @classmethod
    def of(cls, document: Document, origin: str, notes: list[str]) -> "Fields":
        return cls(origin, document, notes, without_nulls(document.content))

    def peek(self, key: str, kind: type[_T]) -> _T | None:
        self.asked.add((*self.path, key))
        value = self.remaining.get(key)
        return None if value is None else self._checked(value, kind, key)

    def take(self, key: str, kind: type[_T]) -> _T | None:
        value = self.peek(key, kind)
        self.discard(key)
        return value

    def require(self, key: str, kind: type[_T], fix: str) -> _T:
        if not (value := self.peek(key, kind)):
            raise self.problem(f"is missing: {fix}", key)
        return value

    def count(self, key: str, least: int = 0, most: int = 2**31 - 1) -> int | None:
        value = self.take(key, int)
        if value is not None and not least <= value <= most:
            raise self.problem(f"is {value}: give a number from {least} to {most}", key)
        return value

    def peek_list(self, key: str, kind: type[_T]) -> list[_T]:
        return [self._checked(item, kind, key, index) for index, item in enumerate(self.peek(key, list) or [])]

    def take_labels(self, key: str) -> dict[str, str]:
        return {name: self._checked(value, str, key, name) for name, value in (self.take(key, dict) or {}).items()}

    def take_rest(self) -> Object:
        rest = dict(self.remaining)
        self.remaining.clear()
        return rest

    def discard(self, *keys: str) -> None:
        for key in keys:
            self.remaining.pop(key, None)

    def drop(self, key: str, reason: str, default: object = None) -> None:
        """Says nothing of a field that is not there, or that holds Kubeflow's default."""
        if self.remaining.pop(key, default) != default:
            self.note(f"left out: {reason}", key)

    def section(self, key: str) -> "Fields":
        return replace(self, remaining=self.peek(key, dict) or {}, path=(*self.path, key))

    def sections(self, key: str) -> list["Fields"]:
        items = self.peek_list(key, dict)
        self.asked.update((*self.path, key, index) for index in range(len(items)))
        return [replace(self, remaining=item, path=(*self.path, key, index)) for index, item in enumerate(items)]

    def place(self, *below: str | int) -> str:
        return f"{self.origin}:{self.document.line_of((*self.path, *below))}: "

    def note(self, message: str, *below: str | int) -> None:
        self.notes.append(self._line(message, below))

    def problem(self, message: str, *below: str | int) -> InvalidJob:
        return InvalidJob(self._line(message, below))

    def note_leftovers(self) -> None:
        for path, value in leaves(self.remaining):
            if path and not (value in ({}, []) and path in self.asked):
                self.note(f"left out: a DDPJob has no equivalent{self._suggestion(path)}", *path)

    def _suggestion(self, path: FieldPath) -> str:
        for depth, key in enumerate(path):
            known = sorted(str(asked[-1]) for asked in self.asked if asked[:-1] == path[:depth])
            if str(key) not in known and (close := difflib.get_close_matches(str(key), known, n=1, cutoff=0.85)):
                return f'. Did you mean "{close[0]}"?'
        return ""

    def _line(self, message: str, below: FieldPath) -> str:
        field_name = dotted((*self.path, *below))
        return "\\n".join(f"{self.place(*below)}{field_name}{': ' if field_name else ''}{message}".splitlines())

    def _checked(self, value: Any, kind: type[_T], *below: str | int) -> _T:
        if type(value) is kind:
            return value
        fix = ""
        if kind is str and isinstance(value, int | float):
            fix = ": put it in quotes"
        elif kind is int and isinstance(value, str) and value.isdecimal():
            fix = ": remove the quotes"
        shown = json.dumps(value, ensure_ascii=False)[:60]
        raise self.problem(f"must be {_TYPE_NAMES[kind]}, not {shown}{fix}", *below)
