"""Catches two mistakes that would go unnoticed under `ddpjob.init`, and says which loop to write instead.

One is training outside `run.epochs` and `run.steps`, where no step is counted or saved. The other is drawing random
batches without a prepared loader, which gives every rank the same batches.
"""

import inspect
import re
from types import FrameType
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from ddpjob.errors import Error
from ddpjob.frontends.loop.script_frames import script_frames
from ddpjob.frontends.rewind import feeds, origins
from ddpjob.session.session import Session
from ddpjob.state import randomness
from ddpjob.state.keys import Kind

_LOOPS = ("epochs", "steps", "hogwild")
_OR_PROTECT = "To keep the loop as it is, use ddpjob.protect in place of ddpjob.init."
_CALLS_COMPARED = 4


class StepsOutsideLoops:
    """A script that has no loop of the library's would count no steps, and save nothing."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self.have_stepped: set[int] = set()
        self._is_settled = False
        self._hook = register_optimizer_step_post_hook(self._notice)

    def stop(self) -> None:
        self._hook.remove()

    def _notice(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        session = self._session
        if self._is_settled or session.is_closed or Session.active is not session:
            return
        if not any(optimizer is each for each in session.registry.objects.values()):
            return
        if id(optimizer) not in self.have_stepped:  # one step may be a dry run
            self.have_stepped.add(id(optimizer))
            return
        self._is_settled = True
        # A search for a learning rate may come before the loop. It runs again on a resume, which does no harm.
        if not any(map(_has_loop, script_frames())):
            raise Error(
                "the optimizer steps outside run.epochs and run.steps, so no step is counted and nothing can be "
                "resumed. Write the loop as `for batch in run.steps(loader, n)` or `for epoch in run.epochs(n)`, and "
                f"leave it with `break` where a `while` would end. {_OR_PROTECT}"
            )


def _has_loop(frame: FrameType) -> bool:
    try:
        return re.search(rf"\.({'|'.join(_LOOPS)})\(", inspect.getsource(frame)) is not None
    except (OSError, TypeError):
        return not origins.names_in(frame.f_code).isdisjoint(_LOOPS)


class Draws:
    """Watches a loop over epochs. This one has nothing to look for."""

    def before_epoch(self) -> None:
        pass

    def after_epoch(self) -> None:
        pass

    def close(self) -> None:
        pass


class SameDraws(Draws):
    """Without a prepared loader every rank has the same random state, and may draw the same batches from it."""

    def __init__(self, session: Session, models: list[Any]) -> None:
        self._session = session
        self._inputs: list[int] = []
        self._epochs = 0
        self._random: dict[str, str] = {}
        self._first: list[int] = []

        @torch.compiler.disable  # type: ignore[untyped-decorator]
        def note(_: object, arguments: Any, options: Any) -> None:
            if torch.is_grad_enabled() and len(self._inputs) < _CALLS_COMPARED:
                self._inputs.append(feeds.fingerprint([*arguments, *options.values()]))

        self._hooks = [model.register_forward_pre_hook(note, with_kwargs=True) for model in models]

    def before_epoch(self) -> None:
        if self._hooks:
            self._random = randomness.read()

    def after_epoch(self) -> None:
        """Collective in the second epoch. A batch that never changes is the whole dataset, and no mistake."""
        if not self._hooks:
            return
        self._epochs += 1
        if self._epochs == 1:
            self._first, self._inputs = self._inputs, []
            return
        self.close()
        is_drawn = randomness.read() != self._random and self._inputs != self._first
        seen = self._session.group.exchange((is_drawn, self._first, self._inputs))
        if is_drawn and seen.count(seen[0]) == len(seen) and not self._session.registry.count(Kind.LOADER):
            raise Error(
                f"all {len(seen)} ranks draw the same batches, since ddpjob.init gives them the same random state. "
                "Prepare a DataLoader and loop over `run.steps(loader, n)`, or draw one batch for all ranks and keep "
                f"`batch[run.rank :: run.world_size]`. {_OR_PROTECT}"
            )

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
