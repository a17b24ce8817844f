"""Dataclasses to JSON and back. Unknown fields are ignored, so that a newer sender is understood."""

import dataclasses
import functools
import json
import types
import typing
from collections.abc import Callable
from typing import Any, Literal, TypeVar

from ddpjob.errors import headline_of

Record = TypeVar("Record")


class MalformedMessage(ValueError):
    pass


def encode(record: Any) -> str:
    return json.dumps(record, default=vars, separators=(",", ":"))


def decode(kind: type[Record], text: str | bytes) -> Record:
    try:
        parse: Callable[[Any], Record] = _parser(typing.cast(Any, kind))
        return parse(json.loads(text))
    except (TypeError, ValueError, KeyError, OverflowError, RecursionError) as error:
        raise MalformedMessage(f"not a {kind.__name__}: {headline_of(error)}") from None


@functools.cache
def _parser(kind: Any) -> Callable[[Any], Any]:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        present = _parser(arguments[0])
        return lambda value: None if value is None else present(value)
    if origin is Literal:
        return lambda value: arguments[arguments.index(value)]
    if origin in (tuple, list):
        return lambda value: origin(map(_parser(arguments[0]), _checked(value, list)))
    if origin is dict:
        return lambda value: {key: _parser(arguments[1])(item) for key, item in _checked(value, dict).items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        return _record_parser(kind)
    return lambda value: float(value) if kind is float and type(value) is int else _checked(value, kind)


def _record_parser(kind: Any) -> Callable[[Any], Any]:
    fields = {name: _parser(of) for name, of in typing.get_type_hints(kind).items()}
    required = {each.name for each in dataclasses.fields(kind) if each.default is each.default_factory}  # both unset

    def parse(value: Any) -> Any:
        given = _checked(value, dict)
        return kind(**{name: read(given[name]) for name, read in fields.items() if name in given or name in required})

    return parse


def _checked(value: Any, kind: type) -> Any:
    if type(value) is not kind:
        raise TypeError(f"expected {kind.__name__}, got {type(value).__name__}")
    return value
