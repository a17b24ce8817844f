"""Reads a loop's source to tell its temporary variables from those that carry a value to the next item.

A resume can do without `loss`, which each item sets anew. But it must restore a variable such as `best`.
"""

import ast
import dis
import functools
import linecache
import re
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import NamedTuple

_ONLY_SHOWS = re.compile(r"print|log|info|debug|warning|write|report|set_postfix|set_description|add_scalar")
_SCOPES = (ast.Module, ast.FunctionDef, ast.AsyncFunctionDef)


class Uses(NamedTuple):
    """Names, such as `best` and `self.best`. All are empty where the source cannot be found."""

    assigned: frozenset[str] = frozenset()
    # Each item sets them before it reads them, as it does `loss`.
    temporary: frozenset[str] = frozenset()
    # An item reads the value that they had before it, and not just to print it.
    read: frozenset[str] = frozenset()
    # The same for the code below the loop.
    read_below: frozenset[str] = frozenset()
    named_below: frozenset[str] = frozenset()


@functools.lru_cache(maxsize=64)
def uses_of_loop(filename: str, line: int) -> Uses:
    try:
        tree = ast.parse("".join(linecache.getlines(filename)))
    except (SyntaxError, ValueError):  # the file has changed since it was started
        return Uses()
    loops = (node for node in ast.walk(tree) if isinstance(node, ast.For))
    if (loop := next((each for each in loops if each.lineno <= line <= (each.iter.end_lineno or 0)), None)) is None:
        return Uses()
    inside, below, statements = _Flow(), _Flow(), list(_statements_below(loop, tree))
    fresh = inside.follow([loop.target, *loop.body], set())
    below.follow(statements, set())
    return Uses(
        assigned=frozenset(inside.assigned),
        temporary=frozenset(fresh - inside.read_from_before),
        read=frozenset(inside.read_from_before),
        read_below=frozenset(below.read_from_before),
        named_below=frozenset(node.id for each in statements for node in ast.walk(each) if isinstance(node, ast.Name)),
    )


def is_leaving_loop(frame: FrameType) -> bool:
    """The frame is dropping a loop's iterator for a `break` or a `return`."""
    return dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("POP_")


def _statements_below(loop: ast.For, tree: ast.AST) -> Iterator[ast.stmt]:
    """Up to the end of its function."""
    parents = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}
    node: ast.AST = loop
    while not isinstance(node, _SCOPES):
        node = parents[node]
        for child in ast.iter_child_nodes(node):
            if isinstance(child, ast.stmt) and child.lineno > (loop.end_lineno or 0):
                yield child


def names(node: ast.AST, context: type[ast.expr_context]) -> Iterator[str]:
    """Such as `best` and `self.best`."""
    if isinstance(node, ast.JoinedStr) or (isinstance(node, ast.Call) and only_shows(node)):
        return
    is_attribute = isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name)
    if (isinstance(node, ast.Name) or is_attribute) and isinstance(vars(node)["ctx"], context):
        yield ast.unparse(node)
    for child in ast.iter_child_nodes(node):
        yield from names(child, context)


def only_shows(call: ast.Call) -> bool:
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
                stored = set(names(node, ast.Store))
                comprehended = {
                    name
                    for each in ast.walk(node)
                    if isinstance(each, ast.comprehension)
                    for name in names(each.target, ast.Store)
                }
                self.read_from_before |= set(names(node, ast.Load)) - fresh - comprehended
                self.assigned |= stored - comprehended
                fresh |= set() if isinstance(node, ast.AugAssign) else stored - comprehended
        return fresh


def _shows_only(node: ast.AST) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Call) and only_shows(node.value)
