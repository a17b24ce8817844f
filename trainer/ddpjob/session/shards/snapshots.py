"""Takes one sharded snapshot: the ranks agree on what each writes and where, and then each copies its share.

Each rank has two slots of shared memory. All ranks write to the same one of the two, and spare the slot with the last
complete snapshot while they have a choice. So a kill in the middle of a snapshot always leaves an earlier one whole on
every rank.
"""

import contextlib
import secrets
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from ddpjob.errors import Error
from ddpjob.session import replicas
from ddpjob.session.replicas import Owner
from ddpjob.session.shards import course
from ddpjob.session.shards.room import Room
from ddpjob.session.writer import SAVE_SECONDS, Writer
from ddpjob.snapshots.comparisons import Digests, Moment, differences_among
from ddpjob.snapshots.slots import HEADER_BYTES, Label, Slot, State
from ddpjob.state import rank_part, replica_digests, trees
from ddpjob.state.capture import FIRST_CALL, Capture
from ddpjob.state.keys import Kind
from ddpjob.state.shards import division
from ddpjob.state.shards.pieces import Pieces
from ddpjob.state.slot_memory import LARGE_BYTES
from ddpjob.state.slot_writer import NoRoom, SlotWriter
from ddpjob.storage.manifest import rank_file, shard_file, state_file
from ddpjob.storage.stamps import Share, Stamp

_SETTINGS = (Kind.OPTIMIZER, Kind.SCHEDULER)


class Word(NamedTuple):
    """What a rank says at the meeting before a snapshot."""

    has_new_pieces: bool
    # Of the pieces that it has in common with each group of ranks.
    digests: dict[tuple[int, ...], int]
    # Of its learning rates and the like, where those must be equal.
    settings: int
    course: int
    non_finite: str | None
    # The indices of its slots that are being committed.
    pinned: list[int]
    is_copying: bool
    # Storage has not taken its last commit yet.
    is_behind: bool
    wants_commit: bool
    # Its slots are large, and have yet to be allocated.
    lacks_slots: bool
    # Rank 0's is that of the whole set.
    time: float


class Snapshots:
    def __init__(
        self,
        session: Owner,
        writer: Writer,
        attempt: int,
        kept: int | None,
        rest: Callable[[], dict[str, Any]],
        exchange: Callable[[Any], list[Any]],
    ) -> None:
        """`kept` is the index of the slots that the run has resumed from. `rest` goes into `state.pt`. Collective."""
        group, keeper = session.group, writer.keeper
        self._session, self._writer, self._keeper, self._rest = session, writer, keeper, rest
        self._attempt, self._kept, self._exchange = attempt, kept, exchange
        self._written: set[int] = set()
        self._division: division.Division | None = None
        self._has_told_of_drift = False
        self._time = 0.0
        # Under plain torchrun every start is attempt 1, so this keeps its shares from those of an earlier start.
        self._start, self._count = group.decide(0, lambda: secrets.token_hex(6)), 0
        for index, slot in enumerate(keeper.slots):
            if index != kept:  # or it could count as newer than this attempt's snapshots
                slot.clear()
        self._room = Room(group, keeper, exchange)
        writer.slots = SlotWriter(keeper.slots, group.device, checks_room=False)

    def look(self, thorough: bool, is_behind: bool = False, wants_commit: bool = False) -> tuple[Pieces, Word]:
        registry, slots = self._session.registry, self._keeper.slots
        own, agreed = Pieces(registry.objects, self._session.group.rank), self._division
        shared = agreed.shared if agreed is not None and agreed.pieces == own.pieces else None
        digests = {
            ranks: replica_digests.digest_of([own.tensors[n] for n in names]) for ranks, names in (shared or {}).items()
        }
        return own, Word(
            has_new_pieces=shared is None,
            digests=digests,
            settings=zlib.crc32(repr(self._settings()).encode()),
            course=self._session.course.digest,
            non_finite=own.first_non_finite(thorough or self._writer.is_refusing),
            pinned=[index for index, slot in enumerate(slots) if slot.pinned],
            is_copying=any(slot.pinned_for_copy for slot in slots),
            is_behind=is_behind,
            wants_commit=wants_commit,
            lacks_slots=self._lacks_slots(own),
            time=time.time(),
        )

    def capture(self, own: Pieces, words: Sequence[Word], step: int) -> Capture | None:
        """None for a state that must not be saved. Collective, among ranks that have all said their word."""
        group, self._time = self._session.group, words[0].time
        if len({word.course for word in words}) > 1:
            raise Error(f"{course.MISMATCH.format(step=step)}.")
        if len({word.settings for word in words}) > 1:
            by_rank = [Digests(Moment(0, False, step), each) for each in self._exchange(self._settings())]
            raise Error(replicas.explain(step, list(differences_among(by_rank))))
        non_finite = next(filter(None, (word.non_finite for word in words)), None)
        if not self._writer.note_non_finite(non_finite, step):
            return None
        started = time.perf_counter()
        if self._division is None or _is_outdated(words):
            self._division = self._divide(own, step)
        tensors = {name: each for name, each in own.tensors.items() if self._division.writers[name] == group.rank}
        set_up_seconds = time.perf_counter() - started
        rest = trees.dump({**self._rest(), "objects": own.objects, "shards": self._division.table()})
        return Capture({shard_file(group.rank): tensors}, rest, False, b"", set_up_seconds, state_file(group.rank))

    def free_index(self, words: Sequence[Word]) -> int | None:
        """Of the slots that all ranks may write now."""
        pinned = {index for word in words for index in word.pinned}
        if any(word.is_copying for word in words):
            return None
        # The last set may go only if the one that is being committed is complete too.
        free = [index for index in (0, 1) if index not in pinned and (index != self._kept or pinned <= self._written)]
        return min(free, key=lambda index: index == self._kept, default=None)

    def allocate_beside(self, captured: Capture) -> None:
        with self._giving_up_slots():
            if self._writer.slots is not None:
                self._writer.slots.puts_off(captured)

    def store(self, captured: Capture, step: int, index: int, state: State, commit: bool) -> Slot | None:
        """Returns the slot, or None where none fits."""
        stamp, own, slot = self._next_stamp(step, commit), self._session.registry.own, self._keeper.slots[index]
        part = {rank_file(self._session.group.rank): rank_part.pack(own)} if own else {}
        if state is State.WHOLE:
            self._kept = index
            self._written.add(index)
        else:
            self._written.discard(index)
        with self._keeper.counters.busy(SAVE_SECONDS):
            if (files := self._copy(captured, slot)) is None:
                if commit:
                    self._write(stamp, {**captured.contents(), **{name: [data] for name, data in part.items()}}, None)
                return None
            slot.publish(Label(stamp, slot.append(files, part)), state, commit)
        slot.pin_for_copy(self._room.has_copies and state is State.WHOLE)
        self._keeper.start_commit()
        return slot

    def write_named(self, captured: Capture, step: int, name: str) -> None:
        """Past the slots, which keep what they hold."""
        with self._keeper.counters.busy(SAVE_SECONDS):
            self._write(self._next_stamp(step, True), captured.contents(), name)

    def _next_stamp(self, step: int, commit: bool) -> Stamp:
        group, self._count = self._session.group, self._count + 1
        return Stamp(
            step, self._attempt, self._time, Share(f"{self._start}_{self._count:09}", group.rank, group.size, commit)
        )

    def _settings(self) -> dict[tuple[str, str], int]:
        session = self._session
        objects = {key: item for key, item in session.registry.objects.items() if key.kind in _SETTINGS}
        return replica_digests.settings_of(objects) if session.call == FIRST_CALL else {}

    def _divide(self, own: Pieces, step: int) -> division.Division:
        session, group = self._session, self._session.group
        with self._keeper.counters.busy(SAVE_SECONDS):
            agreed = division.agree(own, group.rank, self._exchange)
        if agreed.drift is not None:
            name, first, other = agreed.drift
            where = f"{name.split('.', 2)[2]} differs between rank {first} and rank {other} at step {step}"
            if session.call == FIRST_CALL:
                raise Error(
                    f"the replicas are not equal: {where}. No checkpoint holds that state. Change weights in the same "
                    "way on every rank. If the script does so already, resume the job on other hardware."
                )
            if group.is_main and not self._has_told_of_drift:
                self._has_told_of_drift = True
                session.log.warning(
                    "%s, though they hold replicas of it. Each rank's own is saved, so a resume stays exact. Check "
                    "that ranks which share it get the same batches and draw the same random numbers",
                    where,
                )
        written = sum(each.nbytes for name, each in own.tensors.items() if agreed.writers[name] == group.rank)
        if (given_up := self._room.check(HEADER_BYTES + written)) and group.is_main:
            session.log.warning("%s", given_up)
        if not self._room.has_slots:
            self._writer.slots = None
        return agreed

    def _copy(self, captured: Capture, slot: Slot) -> dict[str, tuple[int, int]] | None:
        with self._giving_up_slots():
            if self._writer.slots is not None:
                return self._writer.slots.copy(captured, slot)
        return None

    @contextlib.contextmanager
    def _giving_up_slots(self) -> Iterator[None]:
        try:
            yield
        except NoRoom as reason:
            self._session.log.warning("%s. This rank writes straight to the volume", reason)
            self._writer.slots = None

    def _lacks_slots(self, own: Pieces) -> bool:
        if (slots := self._writer.slots) is None:
            return False
        is_first = not slots.memory.size
        return slots.memory.is_growing or (
            is_first and sum(each.nbytes for each in own.tensors.values()) >= LARGE_BYTES
        )

    def _write(self, stamp: Stamp, contents: Any, name: str | None) -> None:
        self._keeper.volume.write(stamp, contents, name)
        self._writer.report_volume()


def _is_outdated(words: Sequence[Word]) -> bool:
    digests = {each for word in words for each in word.digests.items()}
    return any(word.has_new_pieces for word in words) or len(digests) > len(dict(digests))
