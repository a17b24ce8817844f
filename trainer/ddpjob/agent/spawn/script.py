"""Runs the user's script or module as `python -u` would, and tells the agent why it failed."""

import atexit
import builtins
import contextlib
import functools
import importlib
import io
import os
import runpy
import sys
import types
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from pathlib import Path

from ddpjob import errors
from ddpjob.agent.spawn import accelerate_launch, gloo_exit, hooks
from ddpjob.wire import own_stack
from ddpjob.wire.last_words import LastWords
from ddpjob.wire.visits import POST_MORTEM_VARIABLE


def main() -> None:
    run(*sys.argv[1:])


@functools.cache
def set_scene(entry: str, target: str, *arguments: str) -> None:
    """What the program's first import finds. A standby does this before its imports, and so for its workers too."""
    atexit.register(gloo_exit.wait_for_threads)  # first, so that it runs after the script's own
    if entry == "module":
        _fresh_main(Path.cwd(), ["-m", target, *arguments])
        sys.argv = ["-m", *arguments]
        return
    path = Path(target).absolute()
    main = _fresh_main(path.resolve().parent, [target, *arguments])
    vars(main).update(__file__=str(path), __cached__=None, __loader__=SourceFileLoader("__main__", str(path)))
    sys.argv = [target, *arguments]


def run(entry: str, target: str, *arguments: str, replay_imports: Callable[[], None] = lambda: None) -> None:
    last_words, pid = LastWords(), os.getpid()
    opens_debugger = os.environ.get(POST_MORTEM_VARIABLE) == "1"
    try:
        own_stack.offer(pid)
        hooks.after_import("pdb", lambda pdb: setattr(pdb, "set_trace", _set_trace))
        hooks.install()
        accelerate_launch.install()
        set_scene(entry, target, *arguments)
        replay_imports()
        (_run_module if entry == "module" else _run_file)(target)
    except SystemExit as leaving:
        if isinstance(leaving.code, int) and leaving.code % 256:
            last_words.of_exit(leaving.code % 256)
        elif not isinstance(leaving.code, int | None):
            last_words.of_exit(1, str(leaving.code), str(leaving.code).strip().partition("\n")[0])
        raise
    except BaseException as error:
        trace = error.__traceback__
        while trace is not None and trace.tb_frame.f_code.co_filename == __file__:
            trace = trace.tb_next
        sys.last_type, sys.last_value, sys.last_traceback = type(error), error.with_traceback(trace), trace
        if opens_debugger and trace is not None and os.getpid() == pid and type(error).__name__ != "BdbQuit":
            importlib.import_module("ddpjob.debugger").post_mortem(error)
        is_shown = last_words.of_exception(error)
        if isinstance(error, errors.Error):
            sys.stderr.write(errors.describe(error))
        else:  # the script may have a hook of its own, which runs either way
            with contextlib.nullcontext() if is_shown else contextlib.redirect_stderr(io.StringIO()):
                sys.excepthook(type(error), error, trace)
        sys.exit(1)


def _set_trace(**options: object) -> None:
    """In place of pdb's own, which would read from a standard input that is empty."""
    importlib.import_module("ddpjob.debugger").stop_in(sys._getframe(1), **options)


def _fresh_main(path_entry: Path, command: list[str]) -> types.ModuleType:
    main = sys.modules["__main__"] = sys.modules["__mp_main__"] = types.ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    sys.orig_argv = [sys.executable, "-u", *command]
    if not getattr(sys.flags, "safe_path", False):
        sys.path.insert(0, str(path_entry))
    return main


def _run_file(target: str) -> None:
    path = Path(target).absolute()
    exec(compile(path.read_bytes(), str(path), "exec", dont_inherit=True), vars(sys.modules["__main__"]))


def _run_module(target: str) -> None:
    try:
        # What `python -m` itself calls. `run_module` would take `__main__` away again before `atexit` handlers run.
        runpy._run_module_as_main(target)  # type: ignore[attr-defined]
    except SystemExit as leaving:
        if isinstance(leaving.__context__, runpy._Error):  # type: ignore[attr-defined]
            raise errors.Error(f"{leaving.__context__}. Check the name, and that the module is installed.") from None
        raise
