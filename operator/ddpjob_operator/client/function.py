"""Packs a function for `fit`: pickles it with its config, and adds the script that calls it on each worker."""

import inspect
import io
import os
import pkgutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from ddpjob_operator.client.project import MAX_BYTES, size_text
from ddpjob_operator.errors import Error

_OUR_PACKAGES = ("ddpjob", "ddpjob_operator")
_FOLDER = ".ddpjob-fit"
SCRIPT = f"{_FOLDER}/fit.py"


def pack(train: Callable[..., object], config: Any, importable: Path | None) -> dict[str, bytes]:
    """Workers can import the modules in the folder `importable` themselves."""
    import cloudpickle

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, item: object) -> Any:
            # A copy would carry the caller's secrets to the cluster, and hide the worker's own variables.
            return (pkgutil.resolve_name, ("os:environ",)) if item is os.environ else super().reducer_override(item)

    arguments = _arguments(train, config)
    modules = [
        module
        for module in _own_modules(train, importable)
        if module.__name__ not in cloudpickle.list_registry_pickle_by_value()
    ]
    try:
        for module in modules:
            cloudpickle.register_pickle_by_value(module)
        Pickler(buffer := io.BytesIO()).dump((train, arguments))
    except Exception as error:
        raise Error(
            f"the function, its config or a global that it uses cannot be sent to the workers: {error}. "
            "Make such objects inside the function"
        ) from None
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)
    if len(call := buffer.getvalue()) > MAX_BYTES:
        raise Error(
            f"the function, with its config and the globals that it uses, is {size_text(len(call))}, and up to "
            f"{size_text(MAX_BYTES)} can be sent. Load data and models inside the function"
        )
    library = Path(cloudpickle.__file__).parent  # an image need not have it
    return {
        SCRIPT: Path(__file__).with_name("fit_script.py").read_bytes(),
        f"{_FOLDER}/call.pickle": "{}.{}\n".format(*sys.version_info).encode() + call,
        **{f"{_FOLDER}/cloudpickle/{file.name}": file.read_bytes() for file in sorted(library.glob("*.py"))},
    }


def _arguments(train: Callable[..., object], config: Any) -> tuple[Any, ...]:
    if not callable(train):
        raise Error(f"fit needs a function, and got a {type(train).__name__}. For a script, use submit")
    for arguments in [(config,)] if config is not None else [(), ({},)]:
        try:
            inspect.signature(train).bind(*arguments)
        except TypeError:
            continue
        return arguments
    raise Error(f"fit calls the function with its config alone, but it takes {inspect.signature(train)}. Use (config)")


def _own_modules(train: Callable[..., object], importable: Path | None) -> Iterator[ModuleType]:
    """The user's own code travels with the function. What is installed must be installed on the workers too."""
    home = str(getattr(train, "__module__", ""))
    for name, module in list(sys.modules.items()):
        if not isinstance(file := getattr(module, "__dict__", {}).get("__file__"), str) or not file.endswith(".py"):
            continue
        path = Path(file)
        is_installed = path.is_relative_to(sys.base_prefix + "/lib") or {"site-packages", "dist-packages"} & {
            *path.parts
        }
        is_own = name == home or (
            path.is_relative_to(Path.cwd()) and not (importable and path.is_relative_to(importable))
        )
        if is_own and not is_installed and name == module.__name__ and name.partition(".")[0] not in _OUR_PACKAGES:
            yield module
