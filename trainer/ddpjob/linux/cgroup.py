"""Reads this container's free memory and its count of OOM kills, under cgroup v1 and v2.

The count is how an agent tells a worker that ran out of memory from one that was killed for another reason.
"""

import contextlib
from pathlib import Path

_ROOT = Path("/sys/fs/cgroup")


def oom_kills() -> int:
    """How many processes the kernel has killed here for lack of memory."""
    for folder in _folders():
        for name in ("memory.events", "memory.oom_control"):
            if (kills := _table(folder / name).get("oom_kill")) is not None:
                return kills
    return 0


def available_bytes() -> int | None:
    """What could still be allocated, counting file cache as free. None where the system does not say."""
    machine = _table(Path("/proc/meminfo")).get("MemAvailable:")
    bounds = [] if machine is None else [machine * 1024]
    for folder in _folders():
        stat = _table(folder / "memory.stat")
        cache = sum(stat.get(f"total_{kind}", stat.get(kind, 0)) for kind in ("active_file", "inactive_file"))
        for limit, usage in (("memory.max", "memory.current"), ("memory.limit_in_bytes", "memory.usage_in_bytes")):
            with contextlib.suppress(OSError, ValueError):  # "max" is no limit
                bounds.append(int((folder / limit).read_text()) - int((folder / usage).read_text()) + cache)
    return min(bounds, default=None)


def _folders() -> list[Path]:
    """Our own group first. A container usually sees that as the root, whatever path /proc gives."""
    folders = []
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers in ("", "memory"):
                folders += [_ROOT / controllers / path.lstrip("/"), _ROOT / controllers]
    return folders


def _table(path: Path) -> dict[str, int]:
    try:
        return {row[0]: int(row[1]) for row in map(str.split, path.read_text().splitlines())}
    except OSError:
        return {}
