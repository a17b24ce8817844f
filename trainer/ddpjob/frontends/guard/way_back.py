"""Leads a restarted script through its guarded loops, to the item at which its state was saved."""

from collections.abc import Mapping
from typing import Any, NoReturn

from ddpjob.errors import Error
from ddpjob.frontends.guard.loops import Item, Loop, Name, Stage, StoredLoop
from ddpjob.frontends.guard.notes import Notes
from ddpjob.frontends.guard.objects import Protected
from ddpjob.frontends.guard.place import StoredPlace
from ddpjob.frontends.rewind import feeds
from ddpjob.session.session import Session

_START_OVER = "use another output folder, with checkpoint.initFrom if you want to start from the stored weights"


class WayBack:
    def __init__(self, stored: StoredPlace, session: Session, protected: Protected, notes: Notes) -> None:
        # How many of the stored loops the script is inside of again.
        self.depth = 0
        self.stored = stored
        self._loops = stored["loops"]
        self._session = session
        self._protected = protected
        self._notes = notes
        self._has_other_size = session.stored_workers != session.group.size

    @property
    def was_training(self) -> bool:
        return self._loops[-1]["stage"] == Stage.OPEN.value

    def check_lengths(self, lengths: Mapping[str, int | None]) -> None:
        for key, was in self.stored["lengths"].items():
            if not self._has_other_size and lengths.get(key, was) != was:
                self._refuse_length("a DataLoader that this run trains on", was, lengths[key])

    def recognize(self, loop: Loop) -> None:
        """Sets the stage of a loop that begins at the current depth. One that has never trained runs as it is."""
        wanted = self._loops[self.depth]
        if self._is_same(loop.name, wanted["name"]):
            loop.stage = Stage.SEEKING
            return
        for name, end in wanted["siblings"]["trained"]:
            if self._is_same(loop.name, name):
                loop.stage = Stage.SKIPPED
                loop.siblings.add_trained(loop.name, end)
                self._notes.put_back(end)
                return

    def find_item(self, loop: Loop) -> Any:
        """Of a loop that is seeking. Raises StopIteration, with all state restored, if it has nothing left to do."""
        stored, feed = self._loops[self.depth], loop.feed
        self.depth += 1
        item, index = stored["item"], self._index_for(loop, stored)
        loop.start, loop.index, loop.item = stored["start"], index, item
        if not self._goes_on(loop, stored):
            self._restore(self._loops[-1]["item"])
            why = (
                "was left by a break, and stays left"
                if stored["stage"] == Stage.LEFT.value
                else "has nothing left to do"
            )
            self._session.log.info("the loop in %s %s", loop.name.site, why)
            loop.stage = Stage.LEFT if stored["stage"] == Stage.LEFT.value else Stage.EXHAUSTED
            raise StopIteration
        self._notes.put_back(stored["start"])
        try:
            state = None if self._has_other_size else item["feed_state"]
            feed.seek(index, item["mark"], state, self._session.counters.note_progress)
            self._notes.put_back(item["before"])
            value = feed.fetch(index)
        except StopIteration:
            self._refuse_length(f"what the loop in {loop.name.site} reads", f"more than {index}", "fewer")
        for holder in self._protected.holders.values():
            holder.is_placed |= isinstance(feed, feeds.SeekingFeed) and holder.root is feed.source
        self._check_item(loop, stored, value)
        if self.depth == len(self._loops):
            self._restore(item)
        else:
            self._notes.put_back(item["after"])
        loop.stage = Stage.OPEN
        return value

    def lost(self) -> Error:
        wanted = self._loops[min(self.depth, len(self._loops) - 1)]["name"][0]
        return Error(
            f"the stored state is from step {self._session.cursor.step}, in the guarded loop in {wanted}, and the "
            "script has not come back to that loop. Guard the loops around it too, and pass whatever steers them to "
            f"ddpjob.protect. If the script has changed, {_START_OVER}."
        )

    def _is_same(self, name: Name, stored: tuple[str, int, int]) -> bool:
        if name.site in self._loops[self.depth]["siblings"]["sites"]:
            return (name.site, name.turn) == stored[:2]
        return name.order == stored[2]

    def _index_for(self, loop: Loop, stored: StoredLoop) -> int:
        index, was, now = stored["index"], stored["length"], loop.feed.length
        source = loop.feed.source
        if isinstance(source, range) and stored["first_value"] is not None:
            # The script may have moved the start itself, as in `range(guard.step, 1000)`.
            index = max(0, index + (stored["first_value"] - source.start) // source.step)
        if stored["stage"] != Stage.OPEN.value or was == now or not was or not now:
            return index
        is_outermost_count = self.depth == 1 and not loop.feed.may_draw
        if self._has_other_size and not is_outermost_count:
            return index * now // was
        if not is_outermost_count:  # more epochs, or fewer, are no mistake
            self._refuse_length(f"what the loop in {loop.name.site} reads", was, now)
        return index

    def _goes_on(self, loop: Loop, stored: StoredLoop) -> bool:
        has_item = loop.feed.length is None or loop.index < loop.feed.length
        if stored["stage"] == Stage.OPEN.value:
            return has_item
        is_longer = has_item and loop.feed.length is not None and not loop.feed.may_draw
        return stored["stage"] == Stage.EXHAUSTED.value and is_longer

    def _check_item(self, loop: Loop, stored: StoredLoop, value: Any) -> None:
        is_comparable = stored["stage"] == Stage.OPEN.value and not self._has_other_size
        if is_comparable and feeds.fingerprint(value) != stored["item"]["fingerprint"]:
            self._session.admit(
                f"after the resume at step {self._session.cursor.step}, the loop in {loop.name.site} has got another "
                "item than before. Pass what decides its order or its content to ddpjob.protect"
            )

    def _restore(self, item: Item) -> None:
        self._session.restore(thorough=True)
        self._notes.put_back(item["after"])
        for holder in self._protected.holders.values():
            holder.is_placed = False

    def _refuse_length(self, what: str, was: object, now: object) -> NoReturn:
        raise Error(
            f"{what} had {was} items when step {self._session.cursor.step} was saved, and now has {now}. "
            f"Resume with the same data and batch size, or {_START_OVER}."
        )
