"""Lets us patch an `accelerate launch` that a job's `command` starts, even from inside a shell script.

Every Python under that command runs this file as it starts. That may be any Python, with or without ddpjob, so the file
imports nothing of ours until Accelerate is imported.
"""

import contextlib
import importlib
import os
import sys

_FOLDER = os.path.dirname(__file__)  # noqa: PTH120 (pathlib would slow every start)


class _AccelerateWatch:
    _has_acted = False

    def find_spec(self, name: str, *_: object) -> None:
        if name != "accelerate" or self._has_acted:
            return
        self._has_acted = True
        library = _FOLDER.rsplit(os.sep, 4)[0]  # this Python may have no ddpjob, or another release
        sys.path.insert(0, library)
        with contextlib.suppress(Exception):
            importlib.import_module("ddpjob.agent.spawn.accelerate_launch").install()
        sys.path.remove(library)


def _give_way() -> None:
    """To the `sitecustomize` that this one hides, if there is one."""
    sys.path[:] = [entry for entry in sys.path if entry != _FOLDER]
    ours = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _AccelerateWatch())
    _give_way()
