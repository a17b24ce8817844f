"""Carries out the methods of `Run` inside one Hogwild process.

A script calls them as it would under DDP. But here each batch is a whole step, and no call waits for another process.
"""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader

from ddpjob.errors import Error
from ddpjob.frontends.hogwild.limits import refuse
from ddpjob.frontends.hogwild.seat_session import SeatSession
from ddpjob.frontends.loop import seeds, weighting
from ddpjob.frontends.loop.data.loaders import EvaluationLoader, TrainingLoader
from ddpjob.frontends.loop.data.plan import Share
from ddpjob.frontends.loop.data.sources import Batches
from ddpjob.frontends.loop.loop import Loop
from ddpjob.session.group import Group


class ShareLoader(TrainingLoader):
    """One process's part of every epoch."""

    may_be_empty = True

    def take_share(self, index: int, processes: int) -> "ShareLoader":
        size = self._split.batch_size * processes
        self._split = dataclasses.replace(self._split, global_batch_size=size, rank=index, world_size=processes)
        return self

    @property
    def accumulates(self) -> bool:
        return False

    def batches(self, key: seeds.Key, epoch: int, position: int) -> Batches:
        return (each for each in super().batches(key, epoch, position) if each[0].weight)

    def _steps_in(self, length: int) -> int:
        full, rest = divmod(length, self._split.global_batch_size)
        return full + (bool(rest) and any(share.weight for share in self._split.shares_of_step(0, rest)))


class PlainBody:
    """Each batch is a step, and nothing is averaged or scaled."""

    stepped = True

    def __init__(self) -> None:
        self.share: Share | None = None
        self.has_trained = False

    def begin(self, share: Share, why_accumulate: str | None) -> None:
        self.share, self.has_trained = share, False

    def end(self) -> None:
        self.share = None

    abandon = end

    def has_used_gradients(self) -> bool:
        return True

    def backward(self, loss: torch.Tensor, weight: Any = None, **options: Any) -> None:
        if weight is None or weighting.checked(weight):  # a batch is a whole step, so only a weight of 0 matters
            loss.backward(**options)

    def clip_grad_norm_(self, parameters: Any, max_norm: float, norm_type: float) -> torch.Tensor:
        return torch.nn.utils.clip_grad_norm_(parameters, max_norm, norm_type)


class Process:
    def __init__(self, session: SeatSession, index: int, group: Group) -> None:
        """`group` is the supervisor's, which has no other member."""
        self.session = session
        self.rank, self.world_size = index, session.cursor.full_size
        self.body = PlainBody()
        self.loop = Loop(session, self.body, index, seed=lambda *_: None)  # the processes race, so no seed would help
        self._group = group
        self._free_passes = 0
        seeds.seed_host(session.cursor.seed, "hogwild", index, session.cursor.step)
        register_optimizer_step_post_hook(self._notice_step)

    def run(self, train: Callable[[], object]) -> None:
        if not self.session.is_closed:
            train()
            self.session.close()

    def prepare(self, *objects: Any, train: bool, accumulate: bool, **options: Any) -> list[Any]:
        if given := [name for name, value in {**options, "accumulate": not accumulate}.items() if value]:
            raise Error(f"run.prepare takes no {', '.join(given)} under Hogwild, where each batch is a step.")
        prepared = list(objects)
        for index, item in enumerate(objects):
            if isinstance(item, DataLoader) and train:
                loader = ShareLoader(item, self._group, self._training_pass, None, False, (1, 1), self.session)
                prepared[index] = loader.take_share(self.rank, self.world_size)
            elif isinstance(item, DataLoader):
                prepared[index] = EvaluationLoader(item, self._group, self._evaluation_pass)
            elif item is not None and not isinstance(item, torch.nn.Module):  # the model is the supervisor's to save
                self.register(f"{type(item).__name__} {len(self.session.objects)}", item)
        return prepared

    def register(self, name: str, item: Any) -> None:
        self.session.track(name, item)

    def report(self, values: Mapping[str, Any]) -> None:
        self.session.report(values)
        if self.body.share is None:  # no step may follow that would send them
            self.session.send_values()

    def save(self, name: str | None) -> None:
        self.session.save(name)

    def gather(self, *_: object) -> NoReturn:
        refuse("gather")

    def export(self, *_: object) -> NoReturn:
        refuse("export")

    def _training_pass(self, loader: ShareLoader) -> Iterator[Any]:
        return self.loop.training_pass(loader) if self.loop.running else self._free_pass(loader)

    def _free_pass(self, loader: ShareLoader) -> Iterator[Any]:
        """Outside `run.epochs` and `run.steps`, each pass is an epoch with an order of its own."""
        epoch, self._free_passes = self._free_passes, self._free_passes + 1
        for share, batch in loader.batches((self.session.cursor.seed, 0, epoch), epoch, 0):
            yield batch
            self.session.counters.samples_done += share.samples

    def _evaluation_pass(self, loader: EvaluationLoader) -> Iterator[Any]:
        for _, batch in loader.batches(self.session.cursor.seed):
            self.session.counters.note_progress()
            yield batch

    def _notice_step(self, *_: object) -> None:
        if self.body.share is not None:
            self.body.has_trained = True
            return
        self.session.step_done()  # of a function that reads its data without the loop
        if not self.loop.running:
            self.session.safe_point()
