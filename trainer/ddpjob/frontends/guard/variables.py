"""Finds the script's variables that carry a value from one item of a loop to the next. A resume cannot restore them."""

import ast
import functools
import inspect
import linecache
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import FrameType
from typing import Any

_OURS = str(Path(__file__).parent)
_ONLY_SHOWS = re.compile(r"print|log|info|debug|warning|write|report|set_postfix|set_description|add_scalar")


def script_frames() -> Iterator[FrameType]:
    """Of the callers, from the innermost outwards."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if not frame.f_code.co_filename.startswith(_OURS):
            yield frame
        frame = frame.f_back


def script_variables() -> dict[str, Any]:
    """What the callers can name, with the attributes of a `self`."""
    found: dict[str, Any] = {}
    for frame in script_frames():
        own = {f"self.{name}": each for name, each in getattr(frame.f_locals.get("self"), "__dict__", {}).items()}
        found = {**frame.f_globals, **frame.f_locals, **own, **found}
        if frame.f_globals.get("__name__") == "__main__" and frame.f_code.co_name == "<module>":
            break
    return found


def carried_by_current_loop(is_protected: Callable[[object], bool]) -> list[str]:
    """Call it during the first fetch. Values that the loop only adds up and prints do not count."""
    frame = next((each for each in script_frames() if not each.f_code.co_flags & inspect.CO_GENERATOR), None)
    if frame is None or (loop := _loop_at(frame.f_code.co_filename, frame.f_lineno)) is None:
        return []
    flow = _Flow()
    flow.follow(loop.body, set(_names(loop.target, ast.Store)))
    known, carried = {**frame.f_globals, **frame.f_locals}, []
    for name in sorted(flow.read_from_before & flow.assigned):
        owner = name.partition(".")[0]
        if owner in known and not is_protected(known[owner]):
            carried.append(name)
    return carried


@functools.lru_cache(maxsize=4)
def _tree_of(filename: str) -> ast.AST | None:
    try:
        return ast.parse("".join(linecache.getlines(filename)))
    except (SyntaxError, ValueError):  # the file has changed since it was started
        return None


def _loop_at(filename: str, line: int) -> ast.For | None:
    loops = (node for node in ast.walk(_tree_of(filename) or ast.Pass()) if isinstance(node, ast.For))
    return next((loop for loop in loops if loop.lineno <= line <= (loop.iter.end_lineno or 0)), None)


def _names(node: ast.AST, context: type[ast.expr_context]) -> Iterator[str]:
    """Such as `best` and `self.best`."""
    if isinstance(node, ast.JoinedStr) or (isinstance(node, ast.Call) and _only_shows(node)):
        return
    is_attribute = isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name)
    if (isinstance(node, ast.Name) or is_attribute) and isinstance(vars(node)["ctx"], context):
        yield ast.unparse(node)
    for child in ast.iter_child_nodes(node):
        yield from _names(child, context)


def _only_shows(call: ast.Call) -> bool:
    return bool(_ONLY_SHOWS.fullmatch(getattr(call.func, "attr", None) or getattr(call.func, "id", "")))


class _Flow:
    def __init__(self) -> None:
        self.assigned: set[str] = set()
        # Read on some path through the loop's body on which it has not been set yet.
        self.read_from_before: set[str] = set()

    def follow(self, statements: Sequence[ast.AST], fresh: set[str]) -> set[str]:
        """`fresh` are the names that have been set on every path so far. Returns them as they are afterwards."""
        fresh = set(fresh)
        for node in statements:
            if isinstance(node, ast.If):
                if not all(map(_shows_only, (*node.body, *node.orelse))):
                    self.follow([node.test], fresh)
                fresh = self.follow(node.body, fresh) & self.follow(node.orelse, fresh)
            elif isinstance(node, ast.For):
                fresh = self.follow([node.iter, node.target, *node.body], fresh)
            elif isinstance(node, ast.While | ast.With | ast.Try):
                fresh = self.follow(list(ast.iter_child_nodes(node)), fresh)
            else:
                stored = set(_names(node, ast.Store))
                comprehended = {
                    name
                    for each in ast.walk(node)
                    if isinstance(each, ast.comprehension)
                    for name in _names(each.target, ast.Store)
                }
                self.read_from_before |= set(_names(node, ast.Load)) - fresh - comprehended
                self.assigned |= stored - comprehended
                fresh |= set() if isinstance(node, ast.AugAssign) else stored - comprehended
        return fresh


def _shows_only(node: ast.AST) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Call) and _only_shows(node.value)
