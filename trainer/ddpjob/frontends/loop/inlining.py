"""Inlines the methods of a script's own objects into a loop's syntax tree, so that `steering.py` sees what they change.

For example, `if stopper(loss):` becomes the body of `__call__`, with `stopper` in place of `self`, followed by a test
of what that returns. The result is only analyzed, and never run.
"""

import ast
import inspect
import itertools
import textwrap
from collections.abc import Mapping, Sequence, Set
from typing import Any

from ddpjob.frontends.rewind import origins

# These bound the time that a large class takes to read.
_MOST_NESTED_CALLS, _MOST_CALLS = 3, 64


class Inliner(ast.NodeTransformer):
    def __init__(self, objects: Mapping[str, Any], containers: Set[str]) -> None:
        """Both go by their paths. A path such as `self.meter` becomes one name."""
        self._objects, self._containers = objects, containers
        self._calls = 0
        # For each method that is being written out: its object's path, and the classes in which `super()` looks.
        self._stack: list[tuple[str, Sequence[type]]] = []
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
        member, bases = _look_up(type(self._objects[node.value.id]).__mro__, node.attr)
        if isinstance(member, property) and isinstance(node.ctx, ast.Load):
            return self._write_out(node.value.id, member.fget, bases, []) or node
        return node

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        owner, name = (node.func.value, node.func.attr) if isinstance(node.func, ast.Attribute) else (node.func, "")
        if self._stack and isinstance(owner, ast.Call) and getattr(owner.func, "id", None) == "super":
            path, classes = self._stack[-1]
        elif isinstance(owner, ast.Name) and owner.id in self._objects:
            path, classes = owner.id, type(self._objects[owner.id]).__mro__
        else:
            return node
        method, bases = _look_up(classes, name or "__call__")
        return self._write_out(path, method, bases, [*node.args, *(each.value for each in node.keywords)]) or node

    def _write_out(self, path: str, method: Any, bases: Sequence[type], arguments: list[ast.expr]) -> ast.Name | None:
        """Gives the name of the result. Each parameter is taken to depend on all arguments."""
        if len(self._stack) >= _MOST_NESTED_CALLS or self._calls >= _MOST_CALLS or not (source := _source_of(method)):
            return None
        self._calls += 1
        own, *parameters = (each.arg for each in ast.iter_child_nodes(source.args) if isinstance(each, ast.arg))
        stored = {each.id for each in ast.walk(source) if isinstance(each, ast.Name) and type(each.ctx) is ast.Store}
        result = f"call {self._calls}"
        names = {name: f"{name} of {result}" for name in (*parameters, *stored)}
        body = [_Renamer(names | {own: path}, result).visit(each) for each in source.body]
        self._stack.append((path, bases))
        self._called += [
            _assign([result, *names.values()], ast.Constant(None)),
            _assign([names[each] for each in parameters], ast.Tuple(arguments, ast.Load())),
            *self.statements(body),
        ]
        self._stack.pop()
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


def _look_up(classes: Sequence[type], name: str) -> tuple[Any, Sequence[type]]:
    """The member, and the classes after the one that has it."""
    found = ((vars(each)[name], classes[index + 1 :]) for index, each in enumerate(classes) if name in vars(each))
    return next(found, (None, ()))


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
