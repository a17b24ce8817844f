"""Reads a loop's source to find the plain variables that a resume would lose, so that the user can be warned.

Those are variables that carry a value from one round to the next and affect training, such as a counter for early
stopping. The analysis goes backwards from the statements that have an effect. So a variable that reaches only a `print`
is not reported.
"""

import ast
import collections
import itertools
import linecache
import re
from collections.abc import Collection, Iterator, Sequence, Set
from types import FrameType
from typing import Any

import torch

from ddpjob.frontends.loop.inlining import Inliner
from ddpjob.frontends.rewind import flow, origins
from ddpjob.frontends.rewind.digests import is_record

_CONTAINERS = (list, dict, set, collections.deque, collections.defaultdict, collections.Counter)
_NEW_CONTAINERS = (ast.List, ast.Dict, ast.Set, ast.ListComp, ast.DictComp, ast.SetComp)
_FILLS = re.compile(r"append|appendleft|extend|add|update|pop|popleft|clear")
_STEERS_NOTHING = re.compile(
    r"(all_)?(reduce|gather)|sleep|update|dump|write\w+|(log|add)_(?!param)\w+|append|extend"
    r"|(print|show|display|plot)\w*|flush|to_csv|savefig"
)
_MATTERS_AFTERWARDS = re.compile(r"load_state_dict|export|copy_")
_ATTRIBUTE_DEPTH, _KEPT_DEPTH, _MOST_ITEMS = 2, 3, 64
_SCOPES = (ast.Module, ast.FunctionDef, ast.AsyncFunctionDef)


def lost_variables(frame: FrameType, kept: Collection[Any], has_more: bool) -> list[str]:
    """Of the `for` that is asking for an item in `frame`, if a resume enters it midway, or after its last item."""
    try:
        tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))
    except (SyntaxError, ValueError):  # the file has changed since it was started
        return []
    line = frame.f_lineno
    around = [each for each in ast.walk(tree) if isinstance(each, ast.stmt) and each.lineno <= line <= _end(each)]
    scope = [each for each in (tree, *around) if isinstance(each, _SCOPES)][-1]
    loops = [each for each in around if isinstance(each, ast.For) and each.lineno > getattr(scope, "lineno", 0)]
    if not loops or line > _end((loop := loops[-1]).iter):
        return []
    needs = _Needs({**frame.f_globals, **frame.f_locals}, kept, _end(loops[0]))
    try:
        needs.read(scope.body)
    except RecursionError:  # an expression of hundreds of terms
        return []
    at_top, below = needs.of_loops.get(loop, (frozenset(), frozenset()))
    changed = {name for each in loop.body for part in ast.walk(each) for name in needs.changed_by(part)}
    restored = {name for each in kept for name in origins.read_by(getattr(type(each), "load_state_dict", None))}
    return sorted(each for each in changed & (at_top if has_more else below) if each.partition(".")[0] not in restored)


class _Needs:
    def __init__(self, variables: dict[str, Any], kept: Collection[Any], last_line: int) -> None:
        # What a round needs from before it, and what the code below needs.
        self.of_loops: dict[ast.AST, tuple[Set[str], Set[str]]] = {}
        attributes = [value for each in kept for value in list(origins.attributes_of(each).values())]
        ids = {*map(id, kept), *(id(part) for each in attributes for part in _parts(each, _KEPT_DEPTH))}
        loose = dict(_loose(variables, ids, "", _ATTRIBUTE_DEPTH))
        self._containers = {name for name, each in loose.items() if type(each) in _CONTAINERS}
        self._records = {name: each for name, each in loose.items() if type(each) not in _CONTAINERS}
        self._optimizers = {name for name, each in variables.items() if issubclass(type(each), torch.optim.Optimizer)}
        self._last_line = last_line
        self._effects = 0

    def read(self, body: list[ast.stmt]) -> None:
        body = Inliner(self._records, self._containers).statements(body)
        for node in (part for each in body for part in ast.walk(each)):  # these may not exist yet
            if isinstance(node, ast.Assign) and _makes_container(node.value):
                self._containers.update(each.id for each in node.targets if isinstance(each, ast.Name))
        self.before(body, frozenset())

    def before(self, statements: Sequence[ast.AST], needed: Set[str]) -> Set[str]:
        """The variables that are needed above the statements, given those that are needed below them."""
        for node in reversed(statements):
            effects = self._effects
            if isinstance(node, ast.If):
                needed = self.before(node.body, needed) | self.before(node.orelse, needed)
                needed |= _read(node.test) if self._effects > effects else set()
            elif isinstance(node, ast.For | ast.While):
                needed = self._before_loop(node, needed)
                needed |= (
                    _read(node.iter if isinstance(node, ast.For) else node.test) if self._effects > effects else set()
                )
            elif isinstance(node, ast.Return) and node.lineno <= self._last_line:
                self._effects += 1  # as a `break` has
            elif isinstance(node, ast.With | ast.Try):
                needed = self.before(
                    [*node.body, *getattr(node, "orelse", ()), *getattr(node, "finalbody", ())], needed
                )
            elif isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign | ast.Expr | ast.Break | ast.Continue):
                changed, stored = self.changed_by(node), set(flow.names(node, ast.Store))
                if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call) and _name_of(node.value) == "clear":
                    needed -= changed
                    continue
                attributes = tuple(f"{each}." for each in stored)
                replaced = {name for name in needed if name in stored or name.startswith(attributes)}
                if replaced or changed & needed or self._has_effect(node, changed):
                    self._effects += 1
                    needed = needed | stored if isinstance(node, ast.AugAssign) else needed - replaced
                    needed |= _read(node)
        return needed

    def changed_by(self, node: ast.AST) -> set[str]:
        return {name for target in _targets(node) if (name := self._variable(target))}

    def _before_loop(self, loop: ast.For | ast.While, below: Set[str]) -> Set[str]:
        """A loop is taken to have one round at least, as a resumed one has."""
        own = set(flow.names(loop.target, ast.Store)) if isinstance(loop, ast.For) else set()
        at_top, _ = self.of_loops.get(loop, (frozenset(), below))  # from scratch, each nesting would double the time
        while not (more := self.before(loop.body, below | at_top) - own) <= at_top:
            at_top |= more
        self.of_loops[loop] = at_top, below
        return at_top

    def _has_effect(self, node: ast.stmt, changed: set[str]) -> bool:
        call = node.value if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call) else None
        if node.lineno > self._last_line:
            return call is not None and bool(_MATTERS_AFTERWARDS.fullmatch(_name_of(call)))
        if call is not None:
            return not (changed or flow.only_shows(call) or _STEERS_NOTHING.fullmatch(_name_of(call)))
        if isinstance(node, ast.Break | ast.Continue):
            return True
        return not all(map(self._variable, _targets(node))) or any(map(self._uses_optimizer, ast.walk(node)))

    def _uses_optimizer(self, node: ast.AST) -> bool:
        """Calls it, or passes it on. Reading its rate is no use."""
        if not isinstance(node, ast.Call):
            return False
        used = (getattr(node.func, "value", None), *node.args, *(each.value for each in node.keywords))
        return any(getattr(each, "id", None) in self._optimizers for each in used)

    def _variable(self, target: ast.expr) -> str | None:
        """None for a part of another object, such as an optimizer's learning rate."""
        if isinstance(target, ast.Name):
            return target.id
        if isinstance(target, ast.Attribute) and getattr(target.value, "id", None) in self._records:
            return ast.unparse(target)
        while isinstance(target, ast.Subscript):
            target = target.value
        return target.id if isinstance(target, ast.Name) and target.id in self._containers else None


def _parts(item: Any, depth: int) -> Iterator[Any]:
    """What a prepared or registered object holds is taken to be in its `state_dict`."""
    yield item
    inner = item if type(item) in _CONTAINERS else origins.attributes_of(item) if is_record(type(item)) else ()
    if depth:
        for each in list(itertools.islice(inner.values() if isinstance(inner, dict) else inner, _MOST_ITEMS)):
            yield from _parts(each, depth - 1)


def _makes_container(node: ast.expr) -> bool:
    names = ("OrderedDict", *(each.__name__ for each in _CONTAINERS))
    return isinstance(node, _NEW_CONTAINERS) or (isinstance(node, ast.Call) and _name_of(node) in names)


def _loose(variables: dict[str, Any], kept: Set[int], prefix: str, depth: int) -> Iterator[tuple[str, Any]]:
    """The containers and the script's own objects that no snapshot holds, by their paths."""
    for name, each in list(variables.items()):  # another thread may add to them
        if id(each) in kept or id(origins.attributes_of(each)) in kept:
            continue
        if type(each) in _CONTAINERS:
            yield f"{prefix}{name}", each
        elif depth and is_record(type(each)) and not issubclass(type(each), torch.nn.Module):
            yield f"{prefix}{name}", each
            yield from _loose(origins.attributes_of(each), kept, f"{prefix}{name}.", depth - 1)


def _targets(node: ast.AST) -> list[ast.expr]:
    """Filling a container counts as setting an item of it."""
    if isinstance(node, ast.Expr) and isinstance(call := node.value, ast.Call) and isinstance(call.func, ast.Attribute):
        return [ast.Subscript(call.func.value, ast.Constant(0), ast.Store())] * bool(_FILLS.fullmatch(call.func.attr))
    if isinstance(node, ast.Assign):
        return [part for each in node.targets for part in getattr(each, "elts", [each])]
    return [node.target] if isinstance(node, ast.AnnAssign | ast.AugAssign) else []


def _read(node: ast.AST) -> set[str]:
    inner = (each.target for each in ast.walk(node) if isinstance(each, ast.comprehension))
    return set(flow.names(node, ast.Load)) - {name for each in inner for name in flow.names(each, ast.Store)}


def _name_of(call: ast.Call) -> str:
    return str(getattr(call.func, "attr", None) or getattr(call.func, "id", ""))


def _end(node: ast.stmt | ast.expr) -> int:
    return node.end_lineno or 0
