"""Parses YAML and JSON into the same values as kubectl does, and keeps each value's line number for error messages."""

import codecs
import re
from dataclasses import dataclass, field
from typing import Any

import yaml

from ddpjob_operator.errors import InvalidJob

MAX_BYTES = 3 * 2**20  # the API server's own limit for a request
_MAX_VALUES = 100_000
_MAX_DEPTH = 64

FieldPath = tuple[str | int, ...]


@dataclass
class Document:
    content: Any = None
    lines: dict[FieldPath, int] = field(default_factory=dict)

    def line_of(self, path: FieldPath) -> int:
        """Of that field, or of the nearest one above it that is written."""
        return next((self.lines[path[:end]] for end in range(len(path), -1, -1) if path[:end] in self.lines), 1)


_BOOLEANS = {
    spelling: value
    for value, words in ((True, "y yes true on"), (False, "n no false off"))
    for word in words.split()
    for spelling in (word, word.title(), word.upper())
}
_CAUSES = (
    (r"^ *\t", "a tab cannot indent YAML: use spaces"),
    (r"(^ *|:)\xa0", "this line or the one before has a no-break space: type a plain space instead"),
    (r"^```", "a Markdown fence is not part of a manifest: remove the ``` lines"),
    (r"^ *//", "JSON has no comments: remove the // line"),
)
_INTEGER = re.compile(r"[-+]?(0[xX][0-9a-fA-F]+|0[oO][0-7]+|0[bB][01]+|[0-9]{1,30})")
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")


def without_nulls(value: Any) -> Any:
    """The API server takes a field set to null as left out."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def dotted(path: FieldPath) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path).removeprefix(".")


def read_documents(data: bytes, origin: str) -> list[Document]:
    if len(data) > MAX_BYTES:
        raise InvalidJob(f"{origin} is larger than {MAX_BYTES // 2**20} MiB, which no manifest can be")
    text = _decode(data, origin)
    if text.lstrip().startswith("{"):
        text = text.replace("\t", " ")  # JSON may be indented with tabs, and holds none in a string
    try:
        # The base loader leaves scalars as text. PyYAML's own reading of them is not kubectl's: take 1e-3, or 12:30.
        nodes = list(yaml.compose_all(text, yaml.BaseLoader))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InvalidJob(f"{origin}:{line}: {_likely_cause(text, line) or error.problem}") from None
    except yaml.YAMLError:
        raise InvalidJob(f"{origin} holds control characters, so it is not YAML or JSON") from None
    except RecursionError:
        raise InvalidJob(f"{origin} is nested more than {_MAX_DEPTH} levels deep") from None
    builder = _Builder(origin)
    return [builder.document(node) for node in nodes]


def objects_in(document: Document) -> list[Document]:
    content = document.content
    if not isinstance(content, dict):
        return []
    if not (str(content.get("kind")).endswith("List") and isinstance(content.get("items"), list)):
        return [document]
    return [
        Document(item, {path[2:]: line for path, line in document.lines.items() if path[:2] == ("items", index)})
        for index, item in enumerate(content["items"])
        if isinstance(item, dict)
    ]


def _likely_cause(text: str, line: int) -> str | None:
    """For what cannot be seen in an editor, or came along with a paste. The parser may trip only on the next line."""
    near = "\n".join(text.split("\n")[max(0, line - 2) : line])
    return next((cause for pattern, cause in _CAUSES if re.search(pattern, near, re.MULTILINE)), None)


def _decode(data: bytes, origin: str) -> str:
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data[: error.start].count(b"\n") + 1
        raise InvalidJob(f"{origin}:{line}: this is not UTF-8 text: save the file as UTF-8") from None


def _scalar(node: yaml.ScalarNode) -> Any:
    text: str = node.value
    if node.style is not None:  # quoted, or a block
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")  # JSON escapes in pairs
    tagged = node.end_mark.index - node.start_mark.index > len(text) and "!!str" in _source_of(node)
    if tagged:
        return text
    if text in ("", "~", "null", "Null", "NULL"):
        return None
    if text in _BOOLEANS:
        return _BOOLEANS[text]
    digits = text if text.startswith("_") else text.replace("_", "")
    if _INTEGER.fullmatch(digits):
        return int(digits, 8 if re.fullmatch(r"[-+]?0[0-7]+", digits) else 10 if digits.lstrip("+-").isdecimal() else 0)
    if _FLOAT.fullmatch(digits):
        return int(number) if (number := float(digits)).is_integer() else number
    return text


def _source_of(node: yaml.Node) -> str:
    return (node.start_mark.buffer or "")[node.start_mark.pointer : node.end_mark.pointer]


class _Builder:
    def __init__(self, origin: str) -> None:
        self._origin = origin
        self._values = 0
        self._lines: dict[FieldPath, int] = {}

    def document(self, node: yaml.Node) -> Document:
        self._lines = {}
        return Document(self._build(node, (), 0), self._lines)

    def _build(self, node: yaml.Node, path: FieldPath, depth: int) -> Any:
        self._values += 1
        if self._values > _MAX_VALUES or depth > _MAX_DEPTH:
            raise self._problem(node, f"with its aliases the file has over {_MAX_VALUES} values or {_MAX_DEPTH} levels")
        self._lines.setdefault(path, node.start_mark.line + 1)
        if isinstance(node, yaml.ScalarNode):
            return _scalar(node)
        if isinstance(node, yaml.SequenceNode):
            return [self._build(item, (*path, index), depth + 1) for index, item in enumerate(node.value)]
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise self._problem(key, "a key must be plain text: is a {{ template }} left unfilled?")
            if key.value == "<<":
                for source in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    if not isinstance(source, yaml.MappingNode):
                        raise self._problem(key, "<< can only merge a mapping")
                    merged = self._build(source, path, depth + 1) | merged
            elif key.value in own:
                raise self._problem(key, f"the key {key.value!r} is given twice: remove one")
            else:
                self._lines[(*path, key.value)] = key.start_mark.line + 1
                own[key.value] = self._build(value, (*path, key.value), depth + 1)
        return merged | own

    def _problem(self, node: yaml.Node, message: str) -> InvalidJob:
        return InvalidJob(f"{self._origin}:{node.start_mark.line + 1}: {message}")
