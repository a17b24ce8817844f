"""Keeps the list of objects that make up a run's state, and gives each its stored state back on a resume."""

import contextlib
import logging
from collections.abc import Container
from typing import Any

import torch

from ddpjob.errors import Error
from ddpjob.session import model_state
from ddpjob.session.extras import Extras
from ddpjob.session.stored import Stored
from ddpjob.state import trees, weights, zero
from ddpjob.state.apart import TrainedWeights, apart_key
from ddpjob.state.cursor import Cursor
from ddpjob.state.frozen import FrozenPart
from ddpjob.state.keys import Key, Kind
from ddpjob.state.shards import filling

# They come and go with the precision, the number of workers and the script's variables.
_MAY_GO = (Kind.SCALER, Kind.BUCKETS, Kind.BUFFERS, Kind.EPOCH, Kind.GENERATORS)


class Registry:
    """Objects are matched with a checkpoint's by their kind and their order, or by their name."""

    def __init__(
        self,
        cursor: Cursor,
        stored: Stored | None,
        log: logging.Logger,
        restores_early: bool = True,
        extras: Extras | None = None,
    ) -> None:
        """Without `restores_early`, only `finish_resume` changes an object."""
        # The replicated ones, and those that are this rank's own.
        self.objects: dict[Key, Any] = {}
        self.own: dict[Key, Any] = {}
        self.frozen: dict[Key, FrozenPart] = {}
        # Those of `objects` that are not equal on all ranks after all.
        self.differing: set[Key] = set()
        # Each rank holds only a part of `objects`.
        self.is_sharded = False
        self._cursor = cursor
        self._stored = stored
        self._log = log
        self._restores_early = restores_early
        self._extras = extras
        # Optimizers that cannot be loaded yet.
        self._waiting: list[Key] = []

    @property
    def is_resuming(self) -> bool:
        return self._stored is not None

    @property
    def stored(self) -> Stored | None:
        return self._stored

    @property
    def restores_at_once(self) -> bool:
        """With several loops, the code between them may still change an object's shape."""
        return self.is_resuming and self._cursor.loop == 0

    def count(self, kind: Kind) -> int:
        return sum(key.kind is kind for key in (*self.objects, *self.own))

    def add(self, kind: Kind, item: Any, name: str | None = None) -> None:
        """Collective while a resume is under way. A rank's own objects are restored only by `finish_resume`."""
        key = Key(kind, str(self.count(kind) if name is None else name))
        if kind.is_per_rank:
            self.own[key] = item
            return
        if kind is not Kind.MODEL:
            check_new(key, item, self.objects)
        else:
            self.frozen[key] = FrozenPart(item)
        self.objects[key] = item
        if self._extras is not None:
            self._extras.add(key, item)
        if not self._restores_early:
            return
        if self._stored is not None and self.restores_at_once:
            if kind is Kind.OPTIMIZER:
                self._waiting.append(key)
            else:
                self._restore(self._stored, key)
                self._restore_apart(self._stored, key)
            self._restore_ready_optimizers(self._stored)
        elif self._stored is not None and kind is Kind.MODEL:
            with contextlib.suppress(Error):
                self._restore(self._stored, key)

    def restore_groups(self) -> None:
        """Once all models are added: an optimizer gets the parameters that the script gave it during the run."""
        if self._stored is not None and self._extras is not None:
            self._extras.restore_groups(self._stored.extras)
        while self._stored is not None and self._waiting:
            self._restore(self._stored, self._waiting.pop(0))

    def set_apart(self, key: Key) -> Any:
        """Makes a replicated object part of this rank's own state too, and returns what stands for it there."""
        item = self.objects[key]
        self.differing.add(key)
        return self.own.setdefault(apart_key(key), TrainedWeights(item) if key.kind is Kind.MODEL else item)

    def stored_own(self, key: Key) -> Any:
        """The state that one of this rank's own objects is to get, or None."""
        part = self._stored and self._stored.part
        return part.state_of(key) if part and key in part.keys else None

    def restore_for_now(self) -> None:
        """What `add` could not restore yet, for code that runs before `finish_resume`. Collective."""
        self.restore_groups()
        if (stored := self._stored) is not None and not self.restores_at_once:
            for key in self.objects:
                if key in stored.objects and key.kind in (Kind.MODEL, Kind.REGISTERED, Kind.EPOCH):
                    with contextlib.suppress(Error):
                        self._restore(stored, key)
                        self._restore_apart(stored, key)

    def finish_resume(self, thorough: bool) -> None:
        """Code since `add` may have changed what that restored. Only `thorough` reads an optimizer's state again."""
        stored, self._stored = self._stored, None
        if stored is None:
            return
        own_keys, known = stored.part.keys if stored.part else [], self.objects.keys() | self.own.keys()
        own_keys = [key for key in own_keys if key.kind is not Kind.APART]
        if missing := [
            str(key) for key in (*stored.objects, *own_keys) if key not in known and key.kind not in _MAY_GO
        ]:
            raise Error(
                f"{stored.origin} holds {', '.join(missing)}, which the script has not prepared, registered or "
                "protected. Do that before the loop, or use another output folder."
            )
        is_second_time = self._restores_early and self._cursor.loop == 0
        if self._extras is not None:
            self._extras.restore_groups(stored.extras)
        for key, item in self.objects.items():
            if key in self._waiting:
                self._waiting.remove(key)
                self._restore(stored, key)
            elif is_second_time and key.kind is Kind.OPTIMIZER and not thorough and not zero.is_zero(item):
                # A new scheduler resets the learning rate, and preparing the model may have moved it.
                groups = stored.state_of(key, part="param_groups")
                _load_optimizer(item, {"state": item.state_dict()["state"], "param_groups": groups})
            elif not is_second_time or (key in stored.objects and key.kind is not Kind.LOADER):
                self._restore(stored, key)
            self._restore_apart(stored, key)
        if self._extras is not None:
            self._extras.restore(stored.extras)
        for key, item in self.own.items():
            if stored.part and key in own_keys:
                item.load_state_dict(stored.part.state_of(key))
            elif key.kind is Kind.OBJECT:
                self._log.warning("%s holds no %s, which starts afresh", stored.origin, key)
        stored.release()

    def _restore_ready_optimizers(self, stored: Stored) -> None:
        if any(key.kind is Kind.SCHEDULER and key not in self.objects for key in stored.objects):
            return
        for key in list(self._waiting):
            if self._extras is None or self._extras.can_load(key, stored.extras):
                self._waiting.remove(key)
                self._restore(stored, key)

    def _restore_apart(self, stored: Stored, key: Key) -> None:
        if stored.part is None or apart_key(key) not in stored.part.keys:
            return
        if self.is_sharded and key.kind in (Kind.MODEL, Kind.OPTIMIZER):
            raise Error(
                f"each rank of {stored.origin} has its own {key}, which cannot be sharded. Resume without sharding, or "
                "use another output folder, with checkpoint.initFrom if you want to start from rank 0's weights."
            )
        own, state = self.set_apart(key), stored.part.state_of(apart_key(key))
        if key.kind is Kind.OPTIMIZER:
            _load_optimizer(own, state)
        else:
            own.load_state_dict(state)

    def _restore(self, stored: Stored, key: Key) -> None:
        item, kind = self.objects[key], key.kind
        if key not in stored.objects:
            if kind in (Kind.REGISTERED, Kind.SCALER):
                self._log.warning("%s holds no %s, which starts afresh", stored.origin, key)
            elif kind not in (Kind.LOADER, Kind.BUCKETS, Kind.EPOCH):
                raise Error(
                    f"{stored.origin} holds no {key}, so it is of another script. Use another output folder, "
                    "with checkpoint.initFrom if you want to start from its weights."
                )
            return
        by_blocks = self.is_sharded or stored.is_sharded
        if kind is Kind.MODEL and by_blocks:
            filling.fill_model(item, stored.outline(key, item), stored.origin)
            return
        if kind is Kind.MODEL:
            model_state.restore(item, self.frozen[key], stored, key)
            return
        was, now = stored.objects[key].class_name, type(zero.inner(item)).__name__
        try:
            if kind in (Kind.OPTIMIZER, Kind.SCHEDULER) and was != now:
                raise ValueError(f"it was {was} and is now {now}")
            if kind is Kind.OPTIMIZER and by_blocks:
                _load_optimizer(zero.inner(item), filling.optimizer_state(item, stored.outline(key, item)))
            elif kind is Kind.REGISTERED and by_blocks:
                item.load_state_dict(filling.object_state(item, stored.outline(key, item)))
            elif kind is Kind.OPTIMIZER:
                # Straight to the GPU, or every rank of a node would hold all of it in host memory at once.
                is_on_device = all(each.device == stored.group.device for each in weights.parameters_of(item))
                _load_optimizer(item, stored.state_of(key, to_device=is_on_device))
            else:
                item.load_state_dict(stored.state_of(key))
        except (ValueError, KeyError) as error:
            raise Error(
                f"{key} does not fit {stored.origin}: {error}. Resume with the same script and data, or use another "
                "output folder, with checkpoint.initFrom if you want to start from its weights."
            ) from None


def check_new(key: Key, item: Any, known: Container[Key]) -> None:
    """Refuses now what could not be saved later."""
    name = key.name if key.kind is Kind.REGISTERED else str(key)
    if not (hasattr(item, "state_dict") and hasattr(item, "load_state_dict")):
        raise Error(f"{name!r} cannot be registered: a {type(item).__name__} needs state_dict and load_state_dict.")
    if key in known:
        raise Error(f"the name {name!r} is registered already. Register each object once, before the loop.")
    trees.split(zero.state_dict(item), "", {}, str(key))


def _load_optimizer(optimizer: torch.optim.Optimizer, state: dict[str, Any]) -> None:
    for group, stored in zip(optimizer.param_groups, state.get("param_groups", ()), strict=False):
        for name, value in group.items():  # torch leaves these where they are, and a learning rate may be on a GPU
            if isinstance(value, torch.Tensor) and isinstance(stored.get(name), torch.Tensor):
                stored[name] = stored[name].to(value.device)
    optimizer.load_state_dict(state)
    for parameter, values in optimizer.state.items():
        for name, value in values.items() if isinstance(parameter, torch.Tensor) else ():
            # A file holds tensors contiguously, and fused kernels want them laid out as their parameter is.
            if isinstance(value, torch.Tensor) and value.shape == parameter.shape and not parameter.is_contiguous():
                values[name] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
