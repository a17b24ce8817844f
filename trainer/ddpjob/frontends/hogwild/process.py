"""The run as one Hogwild process sees it. The calls are those of DDP, and wait for no other process."""

import contextlib
import dataclasses
import functools
import io
import time
from collections.abc import Callable, Generator, Iterator
from multiprocessing.connection import Connection
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader

from ddpjob.errors import Error, whole
from ddpjob.frontends.hogwild.seat import Seat
from ddpjob.frontends.loop import seeds
from ddpjob.frontends.loop.data.loaders import EvaluationLoader, Loader
from ddpjob.frontends.loop.data.sources import Batches, Pass
from ddpjob.session.group import Group
from ddpjob.session.registry import check_new
from ddpjob.session.reports import as_number
from ddpjob.state import trees
from ddpjob.state.capture import Cursor

_SNAPSHOT_SHARE = 0.003
_REPORT_SECONDS = 0.05
_CALLS = ("prepare", "register", "epochs", "steps", "backward", "clip_grad_norm_", "report", "every", "busy", "save")


class ShareLoader(Loader):
    """One process's part of every epoch."""

    def take_share(self, index: int, processes: int) -> "ShareLoader":
        size = self._split.batch_size * processes
        self._split = dataclasses.replace(self._split, global_batch_size=size, rank=index, world_size=processes)
        return self

    def __len__(self) -> int:
        full, rest = divmod(self._length(), self._split.global_batch_size)
        return full + (bool(rest) and any(share.weight for share in self._split.shares_of_step(0, rest)))

    def batches(self, key: seeds.Key, epoch: int, position: int) -> Batches:
        return (each for each in self._read(Pass(self._split, key, epoch, True, position)) if each[0].weight)


class Process:
    def __init__(self, seat: Seat, count: int, seed: int, group: Group, supervisor: Connection) -> None:
        stored = torch.load(io.BytesIO(state), weights_only=True) if (state := seat.load()) else {}
        self.cursor = Cursor(**stored["cursor"]) if stored else Cursor(seed, count)
        self._is_done: bool = stored.get("is_done", False)
        self._stored: dict[str, Any] = stored.get("objects", {})
        self._seat, self._board, self._group, self._supervisor = seat, seat.board, group, supervisor
        self._objects: dict[str, Any] = {}
        self._values: dict[str, float] = {}
        self._first_step = self.cursor.step
        self._loops_begun = self._epochs = 0
        self._report_at = self._snapshot_at = 0.0
        self._is_in_loop = self._is_in_pass = False
        self._board.step, self._board.epoch = self.cursor.step, self.cursor.epoch
        seeds.seed_host(seed, "hogwild", seat.index, self.cursor.step)
        register_optimizer_step_post_hook(self._count_bare_step)

    def calls(self) -> dict[str, Callable[..., Any]]:
        """What replaces the run's own methods in this process."""
        refused = {name: functools.partial(_refuse, name) for name in ("gather", "export", "hogwild")}
        return {**{name: getattr(self, name) for name in _CALLS}, **refused}

    def run(self, train: Callable[[], object]) -> None:
        if not self._is_done:
            train()
            self._is_done = True
            self._send_values()
            self._snapshot()

    def prepare(self, *objects: Any, train: bool = True, **options: Any) -> Any:
        if options:
            raise Error(f"run.prepare takes no {', '.join(options)} under Hogwild, where each batch is a step.")
        prepared = list(objects)
        for index, item in enumerate(objects):
            if isinstance(item, DataLoader) and train:
                loader = ShareLoader(item, self._group, self._pass)
                prepared[index] = loader.take_share(self._seat.index, self.cursor.full_size)
            elif isinstance(item, DataLoader):
                prepared[index] = EvaluationLoader(item, self._group, self._evaluation_pass)
            elif item is not None and not isinstance(item, torch.nn.Module):  # the model is the supervisor's to save
                self.register(f"{type(item).__name__} {len(self._objects)}", item)
        return prepared[0] if len(prepared) == 1 else tuple(prepared)

    def register(self, name: str, item: Any) -> None:
        check_new(name, item, self._objects)
        self._objects[name] = item
        if name in self._stored:
            item.load_state_dict(self._stored.pop(name))

    def epochs(self, count: int) -> Iterator[int]:
        with self._loop() as is_due:
            self._epochs = whole("the number of epochs", count, 0)
            while is_due and self.cursor.epoch < count:
                yield self.cursor.epoch
                self._next_epoch()
                self._snapshot_if_due()

    def steps(self, loader: ShareLoader, count: int) -> Iterator[Any]:
        with self._loop() as is_due:
            self._epochs, end = 0, self.cursor.loop_start + whole("the number of steps", count, 0)
            self._board.total_steps = end
            while is_due and self.cursor.step < end:
                began_at = self.cursor.position
                if not (yield from self._pass(loader, end)):
                    if not began_at and not self.cursor.position:
                        raise Error(f"process {self._seat.index} gets no batch. Give the loader more data.")
                    self._next_epoch()

    def backward(self, loss: torch.Tensor, **options: Any) -> None:
        loss.backward(**options)

    def clip_grad_norm_(self, parameters: Any, max_norm: float, norm_type: float = 2.0) -> torch.Tensor:
        return torch.nn.utils.clip_grad_norm_(parameters, max_norm, norm_type)

    def report(self, /, **values: Any) -> None:
        for name, value in values.items():
            self._values[name] = float(as_number(name, value))
        if time.monotonic() > self._report_at or not self._is_in_pass:
            self._send_values()

    def every(self, steps: int) -> bool:
        return (self.cursor.step + self._is_in_pass) % whole("steps", steps, 1) == 0

    def busy(self, seconds: float) -> contextlib.AbstractContextManager[None]:
        return self._board.busy(seconds)

    def save(self, name: str | None = None) -> None:
        self._supervisor.send(("save", name))

    @contextlib.contextmanager
    def _loop(self) -> Iterator[bool]:
        """False for a loop that was left behind before a restart."""
        index, cursor = self._loops_begun, self.cursor
        self._loops_begun += 1
        cursor.reach_loop(index)
        self._is_in_loop = True
        try:
            yield index == cursor.loop
        finally:
            self._is_in_loop = False

    def _pass(self, loader: ShareLoader, until_step: int | None = None) -> Generator[Any, None, bool]:
        """Returns True if it stopped at `until_step`."""
        cursor = self.cursor
        if not self._is_in_loop:  # each pass is an epoch, and a restart begins the function again
            cursor.epoch, cursor.position = cursor.epoch + bool(cursor.position), 0
        elif self._epochs and loader.has_length:
            self._board.total_steps = cursor.loop_start + self._epochs * len(loader)
        try:
            for share, batch in loader.batches((cursor.seed, cursor.loop, cursor.epoch), cursor.epoch, cursor.position):
                self._snapshot_if_due()
                self._is_in_pass = True
                yield batch
                cursor.position = share.step_end
                self._board.samples_done += share.samples
                self._finish_step()
                if cursor.step == until_step:
                    return True
        finally:
            self._is_in_pass = False
        return False

    def _evaluation_pass(self, loader: EvaluationLoader) -> Iterator[Any]:
        for _, batch in loader.batches(self.cursor.seed):
            self._board.note_progress()
            yield batch

    def _count_bare_step(self, *_: object) -> None:
        """For a function that reads its data without the library."""
        if not self._is_in_pass:
            self._finish_step()
            if not self._is_in_loop:
                self._snapshot_if_due()

    def _finish_step(self) -> None:
        self.cursor.step += 1
        self._board.step = self.cursor.step
        # How far it is in the function, which without a loop of the library's starts from the top.
        self._board.passed_step = self.cursor.step - (0 if self._is_in_loop else self._first_step)
        self._board.note_progress()

    def _next_epoch(self) -> None:
        self.cursor.next_epoch()
        self._board.epoch = self.cursor.epoch

    def _send_values(self) -> None:
        if self._values:
            self._supervisor.send(("report", self._values))
        self._values, self._report_at = {}, time.monotonic() + _REPORT_SECONDS

    def _snapshot_if_due(self) -> None:
        if time.monotonic() > self._snapshot_at:
            self._snapshot()

    def _snapshot(self) -> None:
        started, buffer = time.monotonic(), io.BytesIO()
        tensors: dict[str, torch.Tensor] = {}
        # Taken apart and joined again, which leaves only what `weights_only` can load.
        states = {name: item.state_dict() for name, item in self._objects.items()}
        objects = trees.join(trees.split(states, "", tensors, "a Hogwild process"), tensors.__getitem__)
        torch.save({"cursor": vars(self.cursor), "objects": objects, "is_done": self._is_done}, buffer)
        self._seat.store(buffer.getbuffer())
        self._snapshot_at = time.monotonic() + (time.monotonic() - started) / _SNAPSHOT_SHARE


def _refuse(name: str, *_: object, **__: object) -> None:
    raise Error(f"run.{name} cannot be called in a Hogwild process. Call it after run.hogwild.")
