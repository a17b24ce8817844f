"""Checks, after a standby has tried an import, whether the import has left something that is unsafe to fork.

A fork would lose a thread or a CUDA context. It would share an open file, shared memory or a random seed with the other
workers. Such an import must run in each worker instead.
"""

import contextlib
import gc
import os
import random
import sys
from pathlib import Path

# pyarrow's allocator does without its thread in a fork.
_HARMLESS_THREADS = {"jemalloc_bg_thd"}
# Counting the GPUs opens the driver's other files. Only starting CUDA opens this one.
_CUDA_FILE = "/dev/nvidia-uvm"
# It draws the first id for a terminal's links.
_DRAWS_ONCE = "rich.style"


class Residue:
    """Made before an import, and asked after it."""

    def __init__(self) -> None:
        self._files, self._shared_memory = _open_files(), _shared_memory()
        self._random, self._other_generators = random.getstate(), _other_generators()
        self._had_drawn = _DRAWS_ONCE in sys.modules

    @property
    def draws(self) -> int:
        """Those from `random` that are known to decide nothing."""
        return int(not self._had_drawn and _DRAWS_ONCE in sys.modules and random.getstate() != self._random)

    def harm(self) -> str | None:
        if _has_started_cuda():
            return "starts CUDA"
        if _has_threads():
            return "starts a thread"
        if self._new_files():
            gc.collect()
        if files := self._new_files():
            return f"keeps {files[0]} open"
        if _shared_memory() - self._shared_memory:
            return "makes shared memory, or a lock between processes"
        expected = random.Random()
        expected.setstate(self._random)
        for _ in range(self.draws):
            expected.getrandbits(32)
        if (random.getstate(), _other_generators()) != (expected.getstate(), self._other_generators):
            return "seeds or draws from a global random generator"
        return None

    def _new_files(self) -> list[str]:
        new = (name for _, name in _open_files() - self._files)
        return sorted(name for name in new if not name.startswith(("/dev/null", "/dev/urandom", "/dev/nvidia")))


def private_bytes() -> int:
    """What this process has allocated. Its forks share that until they write to it."""
    resident, shared = map(int, _lines("statm")[0].split()[1:3])
    return (resident - shared) * os.sysconf("SC_PAGE_SIZE")


def _has_started_cuda() -> bool:
    cuda = sys.modules["torch"].cuda
    if cuda.is_initialized() or any(name.startswith(_CUDA_FILE) for _, name in _open_files()):
        return True
    # Merely asking the runtime for its devices spoils forks, and only a fork can tell.
    if (pid := os.fork()) == 0:
        os._exit(int(cuda._is_in_bad_fork()))
    return os.waitpid(pid, 0)[1] != 0


def _has_threads() -> bool:
    """Ask after a fork, before which OpenBLAS ends its threads."""
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):  # it has ended
            if int(task.name) != os.getpid() and (task / "comm").read_text().strip() not in _HARMLESS_THREADS:
                return True
    return False


def _open_files() -> set[tuple[str, str]]:
    found = set()
    for link in list(Path("/proc/self/fd").iterdir()):
        with contextlib.suppress(OSError):  # the listing's own
            found.add((link.name, str(link.readlink())))
    return found


def _shared_memory() -> set[str]:
    return {line for line in _lines("maps") if " rw-s " in line and "/dev/nvidia" not in line}


def _other_generators() -> list[object]:
    states: list[object] = [sys.modules["torch"].get_rng_state().tolist()]
    if (numpy := sys.modules.get("numpy.random")) is not None:
        _, key, *position = numpy.get_state()
        states += [key.tobytes(), position]
    return states


def _lines(name: str) -> list[str]:
    return Path("/proc/self", name).read_text(errors="replace").splitlines()
