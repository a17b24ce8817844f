"""Resumes a `Run` in the middle of an epoch, so that the code above the inner loop takes effect only once.

That code, such as a scheduler's step at the top of the epoch, has to run again after a fault. So we copy the small
state at the top of each epoch, which we call a note. A resume puts the note back, and the code sees what it saw the
first time. When the script then asks for its batch, the resume restores the whole state.
"""

import hashlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import Dataset, IterableDataset, Sampler

from ddpjob.frontends.loop import generators, script_frames, steering
from ddpjob.frontends.loop.data.loaders import Loader, TrainingLoader
from ddpjob.frontends.loop.data.sources import Batches
from ddpjob.frontends.loop.loose_loops import Draws, SameDraws, StepsOutsideLoops
from ddpjob.frontends.loop.notes import Notes
from ddpjob.frontends.rewind import data_state, values
from ddpjob.session.session import Session
from ddpjob.state import layout, randomness, trees
from ddpjob.state.keys import Key, Kind

# Every snapshot carries the note. A larger object is restored too, but the code above the loop sees its later state.
_SMALL_BYTES = 2**16
_REPLAY_SECONDS = 3600
_GENERATORS = Key(Kind.GENERATORS, "0")


class EpochNotes(Notes):
    def __init__(self, session: Session, models: list[Any]) -> None:
        self._session, self._group, self._models = session, session.group, models
        self._loose_steps = StepsOutsideLoops(session)
        self._loaders: list[Loader] = []
        self._without_baseline: list[Loader] = []
        self._is_tracked = False
        self._generators: generators.Generators | None = None
        # Generators that no snapshot holds, with their state at the start of the first pass.
        self._unkept: dict[str, tuple[Any, str]] | None = None
        # As text, which every mark and snapshot of the epoch takes as it is.
        self._objects = ""
        # The loaders' notes of the epoch's top, and of the loop's end: one for all ranks, or one for each.
        self._top: list[torch.Tensor] = []
        self._end: list[torch.Tensor] | None = None
        self._is_rank_0s = False
        # The loader that this epoch has begun to read, and the lines that have only looked at a batch of it.
        self._reader: TrainingLoader | None = None
        self._looks: list[str] = []
        self._line = ""
        self._stored: dict[str, Any] | None = None
        self._stored_pass: dict[str, Any] | None = None
        self._optimizer_marks: list[tuple[int, int]] = []
        # The loops whose source has been read for plain variables, by file and line.
        self._read_loops: set[tuple[str, int]] = set()

    def add(self, loader: Loader) -> None:
        self._loaders.append(loader)
        self._without_baseline.append(loader)

    def state_dict(self) -> dict[str, Any]:
        place = self._stored_pass or (None if self._reader is None else self._reader.memory.place())
        return {
            "objects": self._objects,
            "top": self._top,
            "end": self._end,
            "is_rank_0s": self._is_rank_0s,
            "has_begun": self._reader is not None or self._stored_pass is not None,
            "looks": self._looks,
            "pass": layout.as_tensor(trees.dump(place)) if place else None,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._stored = self._stored or state

    def before_loop(self) -> None:
        self._loose_steps.stop()
        while self._without_baseline:
            self._without_baseline.pop().memory.set_baseline()

    def begin_loop(self, has_more: bool) -> None:
        session, registry = self._session, self._session.registry
        is_resuming = session.is_resuming
        if not self._is_tracked and registry.count(Kind.LOADER):
            self._is_tracked = True
            session.track(Kind.EPOCH, self)
        self._find_generators()
        if not is_resuming:
            session.restore()
            self._reader = self._stored_pass = self._end = self._unkept = None
            if has_more:
                self._admit_lost_variables(has_more)
            return
        if self._is_tracked and has_more:
            registry.restore_for_now()
        else:
            self._restore()
        stored = self._stored or {"has_begun": session.cursor.position > 0}  # from before there were notes
        self._top, self._end, self._looks = stored.get("top", []), stored.get("end"), list(stored.get("looks", []))
        self._objects = stored.get("objects", "")
        if stored["has_begun"]:
            self._stored_pass = {} if stored.get("pass") is None else _load(stored["pass"])
        self.is_on_way_back = session.is_resuming and stored["has_begun"]
        if self.is_on_way_back:
            session.discard_report()
            self._put_objects()
            self._optimizer_marks = self._mark_optimizers()
        elif session.is_resuming:
            self._restore()
        self._put_loaders(self._top if has_more or self._end is None else self._end)
        if stored.get("is_rank_0s") and self._top and self._group.size > 1:
            session.admit("the loop was left by a break, which saves the state of only rank 0's sampler and dataset")
        if self._generators is not None:
            self._generators.put_back("top" if self.is_on_way_back else "save")
            self._generators.note_top()
        if has_more or session.cursor.step > session.cursor.loop_start:
            self._admit_lost_variables(has_more)

    def watch_draws(self) -> Draws:
        session = self._session
        if self._group.size == 1 or session.cursor.epoch or session.registry.count(Kind.LOADER):
            return Draws()
        return SameDraws(session, self._models)

    def at_top(self) -> None:
        if not self.is_on_way_back:
            self._note_top(asks_all=True)

    def at_end(self) -> None:
        self._end = self._note_loaders(asks_all=True)

    def at_break(self, has_next_epoch: bool) -> None:
        self.arrive()
        if has_next_epoch:
            self._note_top(asks_all=False)
        self._objects = ""  # a test at the top of the loop must see the state that made it break

    def is_only_a_look(self) -> bool:
        return self.is_on_way_back and script_frames.current_line() in self._looks

    def was_only_a_look(self) -> None:
        if self._line and self._line not in self._looks:
            self._looks.append(self._line)

    def arrive(self) -> None:
        if self.is_on_way_back:
            self.is_on_way_back = False
            self._restore(self._mark_optimizers() != self._optimizer_marks)
            self._session.extras.begin_loop()  # only now can the settings that the user has changed take effect

    def _restore(self, optimizers_have_changed: bool = False) -> None:
        is_stale = optimizers_have_changed or bool(self._loose_steps.have_stepped)
        self._session.restore(thorough=any(self._group.exchange(is_stale)))

    def open_pass(self, loader: TrainingLoader, open_batches: Callable[[], Batches]) -> Batches:
        self._reader, self._line = loader, script_frames.current_line()
        self._looks = [line for line in self._looks if line != self._line]
        self._watch_generators()
        self._admit_lost_variables(has_more=True)
        if self.is_on_way_back:
            with self._session.busy(_REPLAY_SECONDS if self._stored_pass else 0):
                batches = self._reopen(loader, open_batches)
        else:
            loader.memory.note_start()
            batches = open_batches()
            loader.memory.note_opening()
        return batches if self._generators is None else _noting_fetches(batches, self._generators)

    def after_safe_point(self) -> None:
        if self._generators is not None:
            self._generators.forget_fetch()
        elif self._unkept and self._session.cursor.position:
            self._admit_unkept_generators()

    def _reopen(self, loader: TrainingLoader, open_batches: Callable[[], Batches]) -> Batches:
        session, place, memory = self._session, self._stored_pass or {}, loader.memory
        # The checkpoint has a registered dataset as it was after the fetch of this batch.
        is_registered = any(item is loader.dataset for item in session.registry.objects.values())
        if isinstance(loader.dataset, IterableDataset) and not is_registered:
            self.arrive()  # a stream reads its batch while it is opened
        memory.return_to_start(place, session.admit)
        memory.note_start()
        batches = open_batches()
        memory.note_opening()
        if not (is_registered and loader.replays):
            self.arrive()
        # Before the first step, only the fetch of its batch has changed the dataset, and that fetch comes again.
        if session.cursor.position or not loader.replays:
            memory.return_to_save(place, session.admit)
        if self._generators is not None:
            self._generators.put_back("fetch")
        first = list(itertools.islice(batches, 1))
        self.arrive()
        if self._generators is not None and first:
            self._generators.put_back("save")
        self._stored_pass = None
        if first and session.cursor.position:
            script_frames.advance_enumerate(loader.batches_before(session.cursor.position))
        return itertools.chain(first, batches)

    def _note_top(self, asks_all: bool) -> None:
        self._reader = self._stored_pass = self._end = None
        self._looks = []
        if self._generators is not None:
            self._generators.forget_fetch()
            self._generators.note_top()
        elif self._unkept:
            self._admit_unkept_generators()
        if not any(isinstance(loader, TrainingLoader) for loader in self._loaders):
            return  # each epoch is a step
        self._objects = data_state.as_text(objects) if (objects := dict(self._small_objects())) else ""
        self._top = self._note_loaders(asks_all)
        self._is_rank_0s = not asks_all and any(loader.may_differ_by_rank for loader in self._loaders)

    def _small_objects(self) -> Iterator[tuple[str, Any]]:
        for key, item in self._session.registry.objects.items():
            state: Any
            if key.kind is Kind.OPTIMIZER:
                state = [{name: each[name] for name in each.keys() - {"params"}} for each in item.param_groups]
            elif key.kind in (Kind.SCHEDULER, Kind.REGISTERED):
                state = item.state_dict()
            else:
                continue
            most = data_state.ORDER_BYTES if isinstance(item, Sampler | Dataset) else _SMALL_BYTES
            copy = values.copy_of(state, most)
            if copy and all(getattr(each, "is_cpu", True) for _, each in values.walk(state, "")):
                yield str(key), copy

    def _put_objects(self) -> None:
        objects = data_state.from_text(self._objects) if self._objects else {}
        for key, item in self._session.registry.objects.items():
            if str(key) in objects and key.kind is Kind.OPTIMIZER:
                for group, settings in zip(item.param_groups, values.rebuild(objects[str(key)]), strict=False):
                    group.update(settings)
            elif str(key) in objects:
                item.load_state_dict(values.rebuild(objects[str(key)]))

    def _note_loaders(self, asks_all: bool) -> list[torch.Tensor]:
        """Collective with `asks_all`, unless all loaders are plain."""
        notes = [loader.memory.note() for loader in self._loaders]
        parts = [trees.dump(notes) if any(notes) else b""]
        may_differ = asks_all and any(loader.may_differ_by_rank for loader in self._loaders)
        if may_differ and len(set(self._group.exchange(hashlib.sha256(parts[0]).digest()))) > 1:
            parts = self._group.exchange(parts[0] or trees.dump(notes))
        return [layout.as_tensor(part) for part in parts if part]

    def _put_loaders(self, parts: list[torch.Tensor]) -> None:
        notes = _load(parts[self._group.rank % len(parts)]) if parts else []
        for index, loader in enumerate(self._loaders):
            loader.memory.put_back(notes[index] if index < len(notes) else {})

    def _mark_optimizers(self) -> list[tuple[int, int]]:
        """Reading an optimizer's state again takes long, so that is done only if the code above has touched it."""
        return [
            (id(value), getattr(value, "_version", 0))
            for key, item in self._session.registry.objects.items()
            if key.kind is Kind.OPTIMIZER
            for state in item.state.values()
            for value in (state.values() if isinstance(state, dict) else [state])
        ]

    def _find_generators(self) -> None:
        """Collective."""
        session = self._session
        if self._generators is None and any(self._group.exchange(generators.may_draw_later(generators.find()))):
            self._generators = generators.Generators()
            self._generators.stored = session.registry.stored_own(_GENERATORS) or {}
            if self._group.rank >= session.stored_workers:  # it has joined since, and keeps its own seeds
                self._generators.stored = {}
            session.track(Kind.GENERATORS, self._generators)
        if self._generators is not None:
            self._generators.look_for_more()

    def _watch_generators(self) -> None:
        if self._generators is not None:
            self._generators.look_for_more()
        elif self._unkept is None:
            self._unkept = {name: (each, randomness.state_of(each)) for name, each in generators.find().items()}

    def _admit_lost_variables(self, has_more: bool) -> None:
        """Also at the first start, so that the user can mend the script before any fault."""
        session, frame = self._session, next(script_frames.script_frames(), None)
        if frame is None or (place := (frame.f_code.co_filename, frame.f_lineno)) in self._read_loops:
            return
        self._read_loops.add(place)
        if lost := steering.lost_variables(frame, session.registry.objects.values(), has_more):
            session.admit(
                f"the loop changes {', '.join(lost)} and goes by that, but a resume starts a plain variable afresh. "
                "Count with run.step, and keep other values in an object that run.register gets",
                is_news=self._group.is_main,
            )

    def _admit_unkept_generators(self) -> None:
        unkept, self._unkept = self._unkept or {}, {}
        loaders_own = [each for loader in self._loaders for each in loader.memory.generators()]
        for name, (generator, was) in unkept.items():
            if randomness.state_of(generator) != was and not any(generator is each for each in loaders_own):
                self._session.admit(
                    f"the loop draws from the generator {name}, which a resume would not restore. Make it before the "
                    "loop, and seed it again where you now make it"
                )


def _noting_fetches(batches: Batches, kept: generators.Generators) -> Batches:
    while True:
        kept.note_fetch()
        if (pair := next(batches, None)) is None:
            kept.forget_fetch()
            return
        yield pair


def _load(data: torch.Tensor) -> Any:
    return trees.load(layout.as_bytes(data), "the stored state of a loader")
