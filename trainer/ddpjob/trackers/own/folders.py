"""Makes a restarted script log to the same folder as its first attempt did.

By default, `SummaryWriter`, `Trainer` and Lightning name their log folders for the time, the host or the next free
version. Each attempt would then get a new one.
"""

import functools
import inspect
from types import ModuleType
from typing import Any

from ddpjob.trackers.own.memory import Memory

_WRITERS = "SummaryWriter folders"


def keep_writers_folder(module: ModuleType, memory: Memory) -> None:
    original = module.SummaryWriter.__init__
    signature = inspect.signature(original)
    if "log_dir" not in signature.parameters:
        return

    @functools.wraps(original)
    def init(writer: Any, *args: Any, **kwargs: Any) -> None:
        call = signature.bind(writer, *args, **kwargs)
        if call.arguments.get("log_dir") or memory.is_inherited:
            original(writer, *args, **kwargs)
            return
        comment = str(call.arguments.get("comment", ""))
        known = call.arguments["log_dir"] = memory.recall(_WRITERS, comment)
        original(*call.args, **call.kwargs)
        if known is None and isinstance(chosen := getattr(writer, "log_dir", None), str):
            memory.remember(_WRITERS, chosen, comment)

    module.SummaryWriter.__init__ = init


def keep_trainers_folder(module: ModuleType, memory: Memory) -> None:
    original = module.default_logdir
    if inspect.signature(original).parameters:
        return

    @functools.wraps(original)
    def default_logdir() -> Any:
        return original() if memory.is_inherited else memory.choose("Trainer folders", lambda: str(original()))

    vars(module)["default_logdir"] = default_logdir


def keep_versions(module: ModuleType, memory: Memory) -> None:
    """Lightning's. ModelCheckpoint's default folder follows from the first logger's version."""
    logger_class = getattr(module, "TensorBoardLogger", None) or module.CSVLogger
    original = vars(logger_class)["_get_next_version"]  # a class that inherits it has the patch already

    @functools.wraps(original)
    def next_version(logger: Any, *args: Any, **kwargs: Any) -> Any:
        version = original(logger, *args, **kwargs)
        try:
            topic = f"{logger_class.__name__} versions of {logger.name} in {memory.name_of(logger.root_dir)}"
            is_ours = isinstance(version, int) and not memory.is_inherited
            return int(memory.choose(topic, lambda: str(version))) if is_ours else version
        except Exception:
            return version

    logger_class._get_next_version = next_version
