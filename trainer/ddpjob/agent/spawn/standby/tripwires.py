"""Watches an import that a standby is trying, and stops it before it does what each worker must do for itself.

Examples are starting a thread or a process, using the network, and writing a file.
"""

import contextlib
import functools
import os
import random
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

from ddpjob.agent.spawn.imports import FORK_SAFE_CHECK
from ddpjob.agent.spawn.standby import variables
from ddpjob.agent.spawn.standby.leading import is_installed
from ddpjob.agent.spawn.standby.record import Record

# By audit event.
_FORBIDDEN = {
    **dict.fromkeys(("_thread.start_new_thread", "_thread.start_joinable_thread"), "starts a thread"),
    **dict.fromkeys(("subprocess.Popen", "os.system", "os.fork", "os.posix_spawn", "os.exec"), "starts a process"),
    **dict.fromkeys(("socket.connect", "socket.sendto"), "uses the network"),
    "os.chdir": "changes the working directory",
}
_CHANGES = {"os.mkdir", "os.remove", "os.rename", "os.rmdir", "os.symlink", "os.link"}
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT
# They ask about the machine or pick out settings of their own, and keep nothing of a worker's.
_TRUSTED = ("/ctypes/util.py", "/platform.py", "/fsspec/config.py")
# wandb makes these as it is imported, and asks for their names only when it uses them. So a worker can get new ones.
_WANDB_FOLDERS = ("wandb-media", "wandb-artifacts")
_SYSTEM = ("/proc/", "/sys/", "/dev/")
_OURS = str(Path(__file__).parents[3])


class Tripwires:
    def __init__(self, record: Record, output_dir: str, has_rank: bool, trip: Callable[[str, bool], NoReturn]) -> None:
        """`trip` gets what the import does, and whether a standby with a rank could run it."""
        self._record = record
        self._output_dir = Path(output_dir).absolute()
        self._has_rank = has_rank
        self._trip = trip
        self._temporary: list[Path] = []
        self._is_looking = False

    @contextlib.contextmanager
    def around(self) -> Iterator[None]:
        environ = type(os.environ)
        with (
            _audited(self._hear),
            _preceded(environ, "__getitem__", lambda _, name: self._read_variable(os.fsdecode(name))),
            _preceded(environ, "__iter__", lambda _: self._refuse("reads the whole environment")),
            _preceded(threading.Thread, "start", lambda _: self._stop("starts a thread")),  # 3.11 has no event
            _preceded(tempfile.TemporaryDirectory, "__init__", self._note_folder),
            _preceded(random.Random, "seed", self._note_seed),
            # Where NumPy gets a seed that it was not given. Its generators cannot be found again, to seed them anew.
            _preceded(random, "_urandom", lambda _: self._refuse_entropy()),
            _preceded(os, "stat", lambda path, **_: self._look_at("os.stat", (path,))),
        ):
            yield
        for folder, _ in self._record.folders:
            folder.cleanup()
        if any(path.exists() for path in self._temporary):  # the first worker to exit would remove it
            self._stop("keeps a temporary file")

    def _hear(self, event: str, details: tuple[Any, ...]) -> None:
        if event in _FORBIDDEN:
            self._refuse(_FORBIDDEN[event])
        elif event in ("os.putenv", "os.unsetenv"):
            self._write_variable(*map(os.fsdecode, details))
        elif event in ("tempfile.mkstemp", "tempfile.mkdtemp"):
            self._temporary.append(Path(os.fsdecode(details[0])).absolute())
        elif event == "exec" and getattr(details[0], "co_filename", "").startswith("/"):
            self._look_at("os.stat", (details[0].co_filename,))  # an installed module may import one of the job's own
        elif event in _CHANGES or event in ("open", "os.listdir", "os.scandir", "os.stat"):
            self._look_at(event, details)

    def _look_at(self, event: str, details: tuple[Any, ...]) -> None:
        if self._is_looking or not isinstance(details[0], str | bytes | os.PathLike):
            return
        self._is_looking = True  # looking at a path raises events too
        try:
            self._use_path(event, os.fsdecode(details[0]), event == "open" and bool(details[2] & _WRITING))
        finally:
            self._is_looking = False

    def _use_path(self, event: str, name: str, opens_to_write: bool) -> None:
        changes = opens_to_write or event in _CHANGES
        if "__pycache__" in name or name.startswith(_SYSTEM) or (not changes and is_installed(name)):
            return
        path = Path(name).absolute()
        if any(map(path.is_relative_to, self._temporary)) or _is_called_from(tempfile.__file__):
            return
        # Libraries look around the working directory and `sys.path`, which may lie in the output folder.
        looks_around = name in sys.path or (event == "os.stat" and Path.cwd().is_relative_to(self._output_dir))
        if path.is_relative_to(self._output_dir) and not looks_around:
            self._stop(f"uses {path} in the output folder")
        if changes and not _is_a_cache(path) and not (event == "os.mkdir" and path.is_dir()):
            self._refuse(f"writes {path}")
        if not changes and event in ("open", "os.stat") and not path.is_dir() and not path.is_relative_to(_OURS):
            self._record.files_read[str(path)] = None  # stamped once the imports have ended

    def _note_folder(self, folder: Any, suffix: str | None = None, *_: object, **__: object) -> None:
        if suffix in _WANDB_FOLDERS:
            self._record.folders.append((folder, suffix))

    def _note_seed(self, generator: random.Random, a: object = None, *_: object, **__: object) -> None:
        unseeded = self._record.unseeded
        unseeded[:] = [each for each in unseeded if each is not generator] + [generator] * (a is None)

    def _refuse_entropy(self) -> None:
        if hasattr(sys.modules.get("numpy.random"), "default_rng"):  # or it is the global one, which a worker seeds
            self._stop("takes random numbers from the system, which all workers would then share")

    def _read_variable(self, name: str) -> None:
        record = self._record
        if name in (FORK_SAFE_CHECK, *record.set_by_imports, *record.set_by_script) or _is_called_from(*_TRUSTED):
            return
        if variables.is_of_attempt(name):
            self._stop(f"reads {name}, which differs from one attempt to the next")
        if variables.is_of_rank(name) and not self._has_rank:
            self._stop(f"reads {name}", needs_rank=True)
        record.variables_read.setdefault(name, variables.peek(name))

    def _write_variable(self, name: str, value: str | None = None) -> None:
        if name in self._record.set_by_script and value != variables.peek(name):
            self._stop(f"changes {name}, which the script has set")
        self._record.set_by_imports[name] = value

    def _refuse(self, deed: str) -> None:
        if not _is_called_from(*_TRUSTED):
            self._stop(deed)

    def _stop(self, deed: str, needs_rank: bool = False) -> NoReturn:
        self._is_looking = True
        for path in self._temporary:
            shutil.rmtree(path, ignore_errors=True)
            with contextlib.suppress(OSError):
                path.unlink()
        self._trip(deed, needs_rank)


def _is_a_cache(path: Path) -> bool:
    """Such as ~/.cache and ~/.config, which a library fills at its first import."""
    home = Path(variables.peek("HOME") or "/")
    return path.is_relative_to(home) and str(path.relative_to(home)).startswith(".")


def _is_called_from(*files: str) -> bool:
    """Within the module that is being imported."""
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code.co_name != "<module>":
        if frame.f_code.co_filename.endswith(files):
            return True
        frame = frame.f_back
    return False


@functools.cache
def _audit_hook() -> Any:
    sys.addaudithook(hook := functools.partial(slice))
    return hook


@contextlib.contextmanager
def _audited(hear: Callable[[str, tuple[Any, ...]], None]) -> Iterator[None]:
    """Python cannot remove an audit hook. So ours then turns into a built-in that does nothing, and has no frame."""
    _audit_hook().__setstate__((hear, (), {}, None))
    try:
        yield
    finally:
        _audit_hook().__setstate__((slice, (), {}, None))


@contextlib.contextmanager
def _preceded(owner: object, name: str, notice: Callable[..., None]) -> Iterator[None]:
    original, notices = getattr(owner, name), [notice]

    @functools.wraps(original)
    def wrapper(*arguments: Any, **options: Any) -> Any:
        for each in notices:
            each(*arguments, **options)
        return original(*arguments, **options)

    # Libraries ask these sets what `os.stat` can do.
    abilities = [each for each in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks) if original in each]
    for each in abilities:
        each.add(wrapper)
    setattr(owner, name, wrapper)
    try:
        yield
    finally:
        notices.clear()  # a module may have kept the wrapper
        if getattr(owner, name) is wrapper:
            setattr(owner, name, original)
