"""Tools for copying a snapshot while training goes on.

`Task` runs work on a thread. `before_optimizer_steps` installs a hook, in which an optimizer can wait for that work
before it changes the weights.
"""

import os
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle


class Task:
    def __init__(self, name: str, work: Callable[[], None], device: torch.device) -> None:
        self._error: Exception | None = None
        # None once the work is done.
        self._afterwards: list[Callable[[], None]] | None = []
        self._lock = threading.Lock()
        self._thread = threading.Thread(target=self._run, args=(work, device), name=name, daemon=True)
        self._thread.start()

    @property
    def is_running(self) -> bool:
        return self._thread.is_alive()

    def then(self, action: Callable[[], None]) -> None:
        """Runs `action` once the work is done, and waits for nothing."""
        with self._lock:
            if self._afterwards is not None:
                self._afterwards.append(action)
                return
        action()

    def wait(self) -> None:
        """Raises what the work has raised."""
        self._thread.join()
        error, self._error = self._error, None
        if error is not None:
            raise error

    def _run(self, work: Callable[[], None], device: torch.device) -> None:
        try:
            if device.type == "cuda":
                torch.cuda.set_device(device)
            with torch.no_grad():
                work()
            with self._lock:
                actions, self._afterwards = self._afterwards or [], None
            for action in actions:
                action()
        except Exception as error:
            self._error = error


def before_optimizer_steps(action: Callable[[], None]) -> RemovableHandle:
    """Of any optimizer, in this process and not in its forks."""
    pid = os.getpid()

    def act() -> None:
        if os.getpid() == pid:
            action()

    outside_graph = torch.compiler.disable(act)

    def hook(optimizer: Optimizer, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if torch.compiler.is_compiling():  # only then, since `disable` costs microseconds
            return outside_graph()
        # Lightning runs the whole forward and backward pass as the closure. torch's own optimizers call that first.
        if (closure := options.get("closure")) is None or not type(optimizer).__module__.startswith("torch.optim."):
            return act()

        def closure_then_act() -> Any:
            loss = closure()
            act()
            return loss

        return arguments, options | {"closure": closure_then_act}

    return register_optimizer_step_pre_hook(hook)
