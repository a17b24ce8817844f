"""Finds the imports that a standby may run ahead of time, by reading the script's source.

These leading imports are those of installed packages that come before the script does anything else. The job's own
modules are only read here, never run. Each worker runs them anew, so their side effects and any edits take effect.
"""

import ast
import functools
import importlib.util
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))
# Calls that make a value, and can neither affect a later import nor be affected by one.
_PLAIN_CALLS = {"getLogger", "get_logger", "TypeVar", "NewType", "namedtuple", "Path", "frozenset", "dict", "set"}
_NEVER_AT_IMPORT = {"TYPE_CHECKING", "typing.TYPE_CHECKING"}


@dataclass(frozen=True)
class Statement:
    """One import of an installed module, or one constant that is put into the environment."""

    text: str
    file: str
    line: int
    # The `__name__` of the module that has it.
    home: str
    module: str | None = None
    names: tuple[str, ...] = ()
    # In place of a module.
    variable: str | None = None

    def __str__(self) -> str:
        return f"`{self.text}` ({Path(self.file).name}, line {self.line})"

    @property
    def is_loaded(self) -> bool:
        """Running it would import nothing."""
        if self.module is None:
            return True
        return self.module in sys.modules and all(name in vars(sys.modules[self.module]) for name in self.names)

    @property
    def is_worth_a_standby(self) -> bool:
        return not self.is_loaded and str(self.module).partition(".")[0] not in {*sys.stdlib_module_names, "ddpjob"}


@dataclass
class Plan:
    statements: list[Statement] = field(default_factory=list)
    # The first statement that only a worker may run, and the imports that follow it.
    obstacle: Statement | None = None
    later: list[Statement] = field(default_factory=list)


def plan_for(entry: str, target: str) -> Plan:
    """`sys.path` must be the program's."""
    reader = _Reader(target.partition(".")[0] if entry == "module" else None)
    if entry == "module":
        reader.read_main_module(target)
    else:
        reader.read(str(Path(target).absolute()), "__main__", "")
    return reader.plan


def is_installed(path: str) -> bool:
    file = Path(path)
    return file.is_relative_to(_STANDARD_LIBRARY) or not {"site-packages", "dist-packages"}.isdisjoint(file.parts)


class _Reader:
    def __init__(self, own_package: str | None) -> None:
        self.plan = Plan()
        # It is the job's own even if pip has installed it.
        self._own_package = own_package if own_package not in sys.modules else None
        self._specs: dict[str, ModuleSpec | None] = {}

    def read_main_module(self, name: str) -> None:
        package = name.rpartition(".")[0]
        if package and not self._is_own(package):
            self._add(Statement(f"import {package}", name, 1, "__main__", package))
        spec = self._find(name, reads=False)
        if spec is not None and spec.submodule_search_locations is not None:
            self.read_main_module(f"{name}.__main__")
        elif spec is not None and spec.origin is not None:
            self.read(spec.origin, "__main__", package)

    def read(self, file: str, name: str, package: str) -> None:
        try:
            body = _parse(Path(file).read_bytes()).body
        except (OSError, SyntaxError, ValueError):  # a worker will report it, unless it is a compiled module
            self._stop(Statement(name, file, 1, name))
            return
        for node in body:
            if isinstance(node, ast.Import | ast.ImportFrom):
                for statement in _imports(node, file, name, package):
                    self._follow(statement)
            elif variable := _variable_set_by(node):
                self._add(Statement(ast.unparse(node), file, node.lineno, name, variable=variable))
            elif not _is_inert(node, is_main=name == "__main__"):
                self._stop(Statement(ast.unparse(node).partition("\n")[0][:60], file, node.lineno, name))

    def _follow(self, statement: Statement) -> None:
        assert statement.module is not None
        if not self._is_own(statement.module):
            self._add(statement)
        elif self.plan.obstacle is not None:  # the job's own code may be large
            return
        elif (spec := self._find(statement.module)) is None:
            self._stop(statement)
        elif spec.submodule_search_locations is not None:
            for name in statement.names:
                self._find(f"{statement.module}.{name}")

    def _is_own(self, module: str) -> bool:
        top = module.partition(".")[0]
        if top in sys.modules:
            return False
        spec = importlib.util.find_spec(top) if top else None
        if spec is None or top == self._own_package:
            return True
        places = spec.submodule_search_locations or ([str(spec.origin)] if spec.has_location else [])
        return not all(map(is_installed, places))

    def _find(self, name: str, reads: bool = True) -> ModuleSpec | None:
        """Without running a package's code, as `importlib.util.find_spec` would. Reads each module once."""
        if name in self._specs:
            return self._specs[name]
        package, _, last = name.rpartition(".")
        if not package:
            spec = importlib.util.find_spec(name) if name else None
        else:
            parent = self._find(package, reads=self._is_own(package))
            folders = list(parent.submodule_search_locations or ()) if parent else []
            # By its last name, or a namespace package would look for its parent in `sys.modules`.
            spec = PathFinder.find_spec(last, folders)
        if reads:
            self._specs[name] = spec
            if spec is not None and spec.origin is not None:
                self.read(spec.origin, name, package if spec.submodule_search_locations is None else name)
        return spec

    def _add(self, statement: Statement) -> None:
        (self.plan.later if self.plan.obstacle else self.plan.statements).append(statement)

    def _stop(self, statement: Statement) -> None:
        self.plan.obstacle = self.plan.obstacle or statement


@functools.cache
def _parse(source: bytes) -> ast.Module:
    """A standby reads the program again for each worker."""
    return ast.parse(source)


def _imports(node: ast.Import | ast.ImportFrom, file: str, home: str, package: str) -> Iterator[Statement]:
    if isinstance(node, ast.Import):
        for alias in node.names:
            yield Statement(f"import {alias.name}", file, node.lineno, home, alias.name)
        return
    try:
        module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
    except ImportError:
        module = ""  # which no finder finds
    names = tuple(alias.name for alias in node.names)
    if module != "__future__":
        yield Statement(f"from {module} import {', '.join(names)}", file, node.lineno, home, module, names)


def _variable_set_by(node: ast.stmt) -> str | None:
    match node:
        case ast.Assign([ast.Subscript(owner, ast.Constant(str(name)))], ast.Constant(str())):
            return name if ast.unparse(owner) == "os.environ" else None
        case ast.Expr(ast.Call(function, [ast.Constant(str(name)), ast.Constant(str())], [])):
            return name if ast.unparse(function) == "os.environ.setdefault" else None
    return None


def _is_inert(node: ast.stmt, is_main: bool) -> bool:
    """It only gives a name to something, so a later import may as well come first."""
    match node:
        case ast.Pass() | ast.Expr(ast.Constant()) | ast.FunctionDef() | ast.AsyncFunctionDef():
            return True
        case ast.ClassDef(body=body):
            return all(isinstance(each, ast.AnnAssign) or _is_inert(each, is_main) for each in body)
        case ast.Assign([ast.Name()], value) | ast.AnnAssign(ast.Name(), _, value):
            return value is None or all(map(_is_plain, ast.walk(value)))
        case ast.If(test, _, []):
            condition = ast.unparse(test)
            return condition in _NEVER_AT_IMPORT or (condition == "__name__ == '__main__'" and not is_main)
    return False


def _is_plain(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        return ast.unparse(node.func).rpartition(".")[2] in _PLAIN_CALLS
    return not (isinstance(node, ast.Attribute) and node.attr in ("environ", "modules"))
