"""Makes a restarted script carry on in the same Weights & Biases run.

Each call of `wandb.init` that names no run gets the id that it had in the first attempt.
"""

import contextlib
import functools
import inspect
import os
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from ddpjob.trackers.own.memory import Memory

_TOPIC = "wandb runs"
# With any of these, as an argument, a setting or a variable, the user or a sweep says which run it is.
_CHOICES = ("id", "run_id", "sweep_id", "resume_from", "fork_from", "launch")


def keep_runs(wandb: ModuleType, memory: Memory) -> None:
    original = wandb.init
    signature = inspect.signature(original)
    if not {"id", "resume"} <= signature.parameters.keys():
        return

    @functools.wraps(original)
    def init(*args: Any, **kwargs: Any) -> Any:
        try:
            call = signature.bind(*args, **kwargs)
            is_ours = not memory.is_inherited and not _names_a_run(call.arguments)
        except Exception:
            is_ours = False
        if not is_ours:
            return original(*args, **kwargs)
        name = str(call.arguments.get("name") or "")
        if (run_id := memory.recall(_TOPIC, name)) is None:
            memory.remember(_TOPIC, run_id := os.urandom(6).hex(), name)  # not `random`, which is the script's
        else:
            call.arguments["resume"] = "allow"
            _let_the_config_change()
        call.arguments["id"] = run_id
        run = None
        try:
            run = original(*call.args, **call.kwargs)
            return run
        finally:
            if getattr(run, "id", None) != run_id:  # it has failed, or returned the run that was still open
                memory.put_back(_TOPIC)

    vars(wandb)["init"] = init


def _names_a_run(arguments: Mapping[str, Any]) -> bool:
    session = getattr(sys.modules.get("wandb.sdk.wandb_setup"), "_singleton", None)  # of `wandb.setup(settings)`
    variables = {name: os.environ.get(f"WANDB_{name.upper()}") for name in (*_CHOICES, "resume") if name != "id"}
    for source in (arguments, arguments.get("settings"), getattr(session, "_settings", None), variables):
        given = source if isinstance(source, Mapping) else getattr(source, "__dict__", {})
        # "allow" with no id is the default of Lightning's logger.
        if any(given.get(name) for name in _CHOICES) or given.get("resume") not in (None, "", "allow"):
            return True
    return False


@functools.cache
def _let_the_config_change() -> None:
    """A resumed run has its old config, and wandb raises when the script then sets a new host name or start time."""
    with contextlib.suppress(KeyError, AttributeError):
        config = sys.modules["wandb.sdk.wandb_config"].Config
        original = config._sanitize
        if list(inspect.signature(original).parameters) == ["self", "key", "val", "allow_val_change"]:
            config._sanitize = lambda self, key, val, allow_val_change=None: original(self, key, val, True)
