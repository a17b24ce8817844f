"""Writes the methods of a script's own objects out where they are called, so that `steering` sees what they change.

The result is only read, never run. `if stopper(loss):` becomes the body of `__call__`, with `stopper` for `self`, and a
test of what that returns.
"""

import ast
import inspect
import itertools
import textwrap
from collections.abc import Mapping, Set
from typing import Any

from ddpjob.frontends.rewind import flow, origins

_MOST_NESTED_CALLS = 3


class Inliner(ast.NodeTransformer):
    def __init__(self, objects: Mapping[str, Any], containers: Set[str]) -> None:
        """Both go by their paths. A path such as `self.meter` becomes one name."""
        self._objects, self._containers = objects, containers
        self._numbers = itertools.count()
        self._depth = 0
        # The bodies of the methods that the current statement calls.
        self._called: list[ast.stmt] = []

    def statements(self, body: list[ast.stmt]) -> list[ast.stmt]:
        return [part for each in body for part in self.visit(each)]

    def visit(self, node: ast.AST) -> Any:
        if not isinstance(node, ast.stmt):
            return super().visit(node)
        outer, self._called = self._called, []
        self.generic_visit(node)
        called, self._called = self._called, outer
        for each in itertools.chain(*map(ast.walk, called)):
            ast.copy_location(each, node)
        is_only_the_call = called and isinstance(node, ast.Expr) and isinstance(node.value, ast.Name)
        return called if is_only_the_call else [*called, node]

    def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
        self.generic_visit(node)
        if not isinstance(node.value, ast.Name) or node.value.id not in self._objects:
            return node
        if (path := ast.unparse(node)) in self._objects or path in self._containers:
            return ast.Name(path, node.ctx)
        member = inspect.getattr_static(type(self._objects[node.value.id]), node.attr, None)
        if isinstance(member, property) and isinstance(node.ctx, ast.Load):
            return self._write_out(node.value.id, member.fget, []) or node
        return node

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        owner, name = (node.func.value, node.func.attr) if isinstance(node.func, ast.Attribute) else (node.func, "")
        if not isinstance(owner, ast.Name) or owner.id not in self._objects or flow.only_shows(node):
            return node
        method = inspect.getattr_static(type(self._objects[owner.id]), name or "__call__", None)
        return self._write_out(owner.id, method, [*node.args, *(each.value for each in node.keywords)]) or node

    def _write_out(self, path: str, method: Any, arguments: list[ast.expr]) -> ast.Name | None:
        """Gives the name of the result. Each parameter is taken to depend on all arguments."""
        if self._depth >= _MOST_NESTED_CALLS or (source := _source_of(method)) is None:
            return None
        own, *parameters = (each.arg for each in ast.iter_child_nodes(source.args) if isinstance(each, ast.arg))
        stored = {each.id for each in ast.walk(source) if isinstance(each, ast.Name) and type(each.ctx) is ast.Store}
        result = f"call {next(self._numbers)}"
        names = {name: f"{name} of {result}" for name in (*parameters, *stored)}
        body = [_Renamer(names | {own: path}, result).visit(each) for each in source.body]
        self._depth += 1
        self._called += [
            _assign([result, *names.values()], ast.Constant(None)),
            _assign([names[each] for each in parameters], ast.Tuple(arguments, ast.Load())),
            *self.statements(body),
        ]
        self._depth -= 1
        return ast.Name(result, ast.Load())


class _Renamer(ast.NodeTransformer):
    def __init__(self, names: dict[str, str], result: str) -> None:
        self._names, self._result = names, result

    def visit_Name(self, node: ast.Name) -> ast.Name:
        return ast.Name(self._names.get(node.id, node.id), node.ctx)

    def visit_Return(self, node: ast.Return) -> ast.stmt:
        """Adds to the result, since any `return` may be the one that is taken."""
        value = self.visit(node.value or ast.Constant(None))
        return ast.AugAssign(ast.Name(self._result, ast.Store()), ast.Add(), value)


def _assign(names: list[str], value: ast.expr) -> ast.stmt:
    return ast.Assign([ast.Name(each, ast.Store()) for each in names], value)


def _source_of(method: Any) -> ast.FunctionDef | None:
    if not inspect.isfunction(method) or not any(origins.functions_of(method)) or inspect.isgeneratorfunction(method):
        return None
    try:
        source = ast.parse(textwrap.dedent(inspect.getsource(method))).body[0]
    except (OSError, SyntaxError):  # it has no file, or a string in it is indented less than it
        return None
    return source if isinstance(source, ast.FunctionDef) and source.args.args else None
