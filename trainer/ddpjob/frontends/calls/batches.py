"""Follows the batches of one epoch of a framework's loop, so that a resume can fetch the same batch again.

Loading a batch may draw from a random generator that dropout uses too, and frameworks load ahead. So `Batches` notes
the state that each generator had before the last fetches that drew from it. As a resume passes those fetches again, it
puts the noted states back.
"""

import collections
from collections.abc import Iterator, Sequence
from typing import Any, TypedDict

from ddpjob.frontends.rewind import feeds, loader_parts
from ddpjob.frontends.rewind.passes import Jump, Pass
from ddpjob.state import randomness

# Fetches whose draws are kept, besides those that a loader's processes are ahead by.
_LOADER_DRAWS, _STREAM_DRAWS = 3, 16
# And fetches in which a short loader has started over, and has shuffled.
_RESTART_DRAWS = 128


class Trail(TypedDict):
    """What `Batches.seek` needs."""

    jumps: list[Jump | None]
    # By fetch, and then by generator.
    draws: dict[int, dict[str, str]]


class Batches:
    def __init__(self, sources: Sequence[Any]) -> None:
        """`sources` are the loaders that the framework reads."""
        # Of the last batch.
        self.index = -1
        self.is_open = True
        self.passes: list[Pass] = []
        self._sources = list(sources)
        self._can_jump = all(feeds.is_plain_loader(each) and not _is_stream(each) for each in sources)
        self._jumps: list[Jump | None] = []
        self._generators: dict[str, Any] = {}
        ahead = sum(getattr(each, "num_workers", 0) * (getattr(each, "prefetch_factor", 0) or 0) for each in sources)
        kept = _LOADER_DRAWS + ahead if self._can_jump else _STREAM_DRAWS
        self._draws: dict[str, collections.deque[tuple[int, Any]]] = collections.defaultdict(
            lambda: collections.deque(maxlen=kept)
        )
        self._first_draws: dict[str, Any] = {}
        self._restarts: collections.deque[tuple[int, dict[str, Any]]] = collections.deque(maxlen=_RESTART_DRAWS)
        self._last_states: dict[str, Any] = {}

    def fetch(self, items: Iterator[Any]) -> Any:
        index = self.index + 1
        if index < 2:  # a sampler or a collator may make its generator on first use
            self._find_generators()
        before = {name: randomness.raw_state(each) for name, each in self._generators.items()}
        passes = len(self.passes)
        item = next(items)
        self.index = index
        if index and len(self.passes) > max(passes, len(self._sources)):
            self._restarts.append((index, before))
        for name, state in before.items():
            after = randomness.raw_state(self._generators[name])
            if not randomness.are_equal(state, after):
                self._note_draw(name, state)
                self._last_states[name] = after
        return item

    def adopt(self, this: Pass) -> None:
        """A fetch has begun to read a DataLoader."""
        this.reader, this.jump = self, self._jumps.pop(0) if self._jumps else None
        self.passes.append(this)
        if this.jump is not None and len(this.jump["states"]) != this.processes:
            this.jump["states"] = []  # num_workers has changed

    def trail(self) -> Trail:
        draws: dict[int, dict[str, str]] = collections.defaultdict(dict)
        draws[0] = {name: randomness.as_text(state) for name, state in self._first_draws.items()}
        for name, kept in self._draws.items():
            for index, state in kept:
                draws[index][name] = randomness.as_text(state)
        for index, states in self._restarts:
            draws[index] |= {name: randomness.as_text(state) for name, state in states.items()}
        # The shuffle of a loader that starts over depends on what the others have drawn in the same fetch.
        jumps = [each.way_back() for each in self.passes] if self._can_jump and not self._restarts else []
        return Trail(jumps=jumps, draws=dict(draws))

    def seek(self, items: Iterator[Any], index: int, trail: Trail | None) -> Any:
        """Returns batch `index`, or raises StopIteration. Without a trail, its random parts are drawn anew."""
        draws = trail["draws"] if trail else {}
        rough = [Jump(to=(index - 2) // (n := each.num_workers or 1) * n, states=[]) for each in self._jumpers()]
        self._jumps = list(trail["jumps"] if trail else rough)
        exact_from = min((each for each in draws if each), default=index) if self._can_jump else 0
        while True:
            position = self.index + 1
            if position in draws:
                self._find_generators()
                randomness.write(draws[position], self._generators)
            if 1 < position < exact_from:  # no later resume needs these draws
                item, self.index = next(items), position
            else:
                item = self.fetch(items)
            if position == index:
                return item

    def _jumpers(self) -> list[Any]:
        return self._sources if self._can_jump else []

    def _find_generators(self) -> None:
        self._generators = randomness.default_generators()
        for number, source in enumerate(self._sources):
            self._generators |= {f"{number}{path}": each for path, each in loader_parts.generators_in(source).items()}

    def _note_draw(self, name: str, state: Any) -> None:
        last = self._last_states.get(name)
        if self.index == 0:
            self._first_draws[name] = state
        # A stream is read again in full, so it needs a note only where something else has drawn in between.
        elif self._can_jump or last is None or not randomness.are_equal(last, state):
            self._draws[name].append((self.index, state))


def _is_stream(loader: Any) -> bool:
    return bool(loader._dataset_kind)
