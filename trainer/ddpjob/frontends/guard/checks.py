"""Looks for state that a script changes but has not passed to `ddpjob.protect`, such as a forgotten scheduler.

The checks run in the job's first steps, and raise an error or warn. After a fault it would be too late, since that
state would be lost already.
"""

import contextlib
import gc
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data.dataloader import _BaseDataLoaderIter

from ddpjob.errors import Error
from ddpjob.frontends.guard import census, counting, frames
from ddpjob.frontends.guard.loops import Loop
from ddpjob.frontends.guard.objects import Protected
from ddpjob.frontends.rewind import feeds, loader_parts, values
from ddpjob.session.session import Session
from ddpjob.state import randomness, weights

# What changes between the first safe point and these is state. Later, a change may be a copy for an evaluation.
FIRST_SAFE_POINTS = 3


class Checks:
    def __init__(self, session: Session, protected: Protected) -> None:
        self._session = session
        self._protected = protected
        # By site.
        self._checked: set[str] = set()
        self._warned: set[str] = set()
        self._strangers: dict[str, tuple[Any, object]] = {}
        self._used_iterators: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def before_first_loop(self) -> None:
        if self._loose_companions():
            gc.collect()  # one that the script has replaced must not count
            for name in self._loose_companions():
                raise Error(
                    f"the script has a {name} that ddpjob.protect did not get, so a fault would set it back. "
                    "Make it before the call to ddpjob.protect, and pass it too."
                )

    def at_first_safe_point(self, loops: list[Loop]) -> None:
        """Of the last of `loops`, which are those that are open."""
        loop = loops[-1]
        for doubt in (each.doubt for each in loop.feed.passes if each.doubt):
            self._session.admit(doubt)
        self._refuse_shared_iterator(loop)
        unchecked = {
            each.name.site: each.readers for each in loops if each.readers and each.name.site not in self._checked
        }
        if unchecked:
            self._checked.update(unchecked)
            counting.refuse_wrappers(unchecked)
        if any(wrapper._join_config.enable for wrapper in self._protected.wrappers):
            raise Error(
                "under DDP's Join the ranks take different numbers of steps, so no step has the state of them all. "
                "Give each rank the same number of batches, as DistributedSampler does, and leave Join out."
            )
        if len(loops) == 1 and any(name[0] == loop.name.site for name, _ in loop.siblings.trained):
            self.warn(
                f"the guarded loop in {loop.name.site} is inside a loop that is not guarded. A resume runs all rounds "
                "of that loop again, with nothing in the inner one. Guard it too: for epoch in guard(range(...))"
            )

    def at_early_safe_point(self, count: int, loaders: Iterable[Any]) -> None:
        """`count` is how many this attempt has had."""
        if count == 1 and not self._session.stored_workers:  # a run that got past this check is not refused later
            self._strangers = {name: (each, self._digest(each)) for name, each in self._find_strangers(loaders)}
        for name, (each, digest) in self._strangers.items():
            if self._digest(each) != digest:
                raise Error(
                    f"{name} (a {type(each).__name__}) changes while the script trains, and ddpjob.protect did not get "
                    f"it, so a fault would set it back. Pass it too: ddpjob.protect(..., {name})."
                )
        if count == FIRST_SAFE_POINTS:
            self._strangers = {}

    def before_saving(self, loops: list[Loop]) -> None:
        notes = (each.item["after"] for each in loops if each.item)
        unsaved = {path for note in notes if note and note["variables"] for path in note["variables"]["unsaved"]}
        if unsaved := unsaved - self._warned:
            self._warned |= unsaved
            self.warn(
                f"a fault would set {', '.join(sorted(unsaved))} back, since only small and plain variables are saved "
                "unasked. If that would change the result, pass the object to ddpjob.protect, or a dict that holds it"
            )

    def warn(self, text: str) -> None:
        if self._session.group.is_main and text not in self._warned:
            self._warned.add(text)
            self._session.log.warning("%s", text)

    def _loose_companions(self) -> list[str]:
        """The schedulers and loss scalers that are not protected."""
        found = census.find_all(lambda kind: issubclass(kind, LRScheduler | torch.amp.GradScaler))
        found += filter(values.is_stateful, frames.script_variables().values())  # another library's scheduler
        return [type(each).__name__ for each in found if self._is_companion(each) and not self._protected.covers(each)]

    def _is_companion(self, item: Any) -> bool:
        if isinstance(item, torch.amp.GradScaler):
            return item.is_enabled()
        optimizer = getattr(item, "__dict__", {}).get("optimizer")
        is_scheduler = callable(getattr(type(item), "step", None)) and not values.is_replicated(item)
        return is_scheduler and optimizer is not None and self._protected.covers(optimizer)

    def _find_strangers(self, loaders: Iterable[Any]) -> Iterator[tuple[str, Any]]:
        known = [*randomness.default_generators().values()]
        known += [each for loader in loaders for each in loader_parts.generators_in(loader).values()]
        for name, each in frames.script_variables().items():
            is_model = issubclass(type(each), torch.nn.Module) and not self._protected.covers(weights.unwrap(each))
            if is_model or (randomness.is_generator(each) and not self._protected.covers(each) and each not in known):
                yield name, each

    def _refuse_shared_iterator(self, loop: Loop) -> None:
        for source in loop.feed.behind if not isinstance(loop.feed, feeds.SeekingFeed) else ():
            if self._used_iterators.get(id(source)) is source:
                raise Error(
                    f"the guarded loop in {loop.name.site} reads on in an iterator that an earlier loop has begun, and "
                    "a resume could not find that place. Read it in one guarded loop, or make a new one for each."
                )
            if isinstance(source, Iterator) and not isinstance(source, _BaseDataLoaderIter):
                with contextlib.suppress(TypeError):  # some built-in iterators allow no weak reference
                    self._used_iterators[id(source)] = source

    def _digest(self, item: Any) -> object:
        if not isinstance(item, torch.nn.Module):
            return randomness.state_of(item)
        # A wrapper around the protected model has nothing of its own.
        own = [each for each in item.parameters() if not self._protected.covers(each)]
        return feeds.fingerprint(own[:1] + own[-1:])
