"""The record of one guarded loop: how far it has got, and the name by which a restarted script recognizes it."""

import collections
import enum
from dataclasses import dataclass
from typing import Any, NamedTuple, TypedDict

from ddpjob.frontends.guard.counting import Readers
from ddpjob.frontends.guard.notes import Note
from ddpjob.frontends.guard.variables import StoredVariables, Variables
from ddpjob.frontends.rewind.feeds import Feed

_END_NOTES_KEPT = 16


class Name(NamedTuple):
    """Among the loops that begin in one item of an outer loop, or at the script's top level."""

    # The function and the line that call `guard`, and the how-manieth loop from there this is.
    site: str
    turn: int
    # Among all of them. It counts only where the script was edited, and the lines have moved.
    order: int


class StoredSiblings(TypedDict):
    sites: list[str]
    # The name of each loop that has trained and ended, and the note from its end.
    trained: list[tuple[tuple[str, int, int], Note | None]]


class Siblings:
    def __init__(self) -> None:
        self.trained: list[tuple[tuple[str, int, int], Note | None]] = []
        self._turns: collections.Counter[str] = collections.Counter()

    def name_next(self, site: str) -> Name:
        self._turns[site] += 1
        return Name(site, self._turns[site], self._turns.total())

    def add_trained(self, name: Name, end: Note | None) -> None:
        self.trained.append(((name.site, name.turn, name.order), end))
        if len(self.trained) > _END_NOTES_KEPT:
            self.trained[-_END_NOTES_KEPT - 1] = self.trained[-_END_NOTES_KEPT - 1][0], None

    def stored(self) -> StoredSiblings:
        return StoredSiblings(sites=list(self._turns), trained=self.trained)


class Item(TypedDict):
    """How to get a loop's current item again."""

    # From before and after its fetch.
    before: Note | None
    after: Note | None
    mark: Any
    feed_state: Any
    fingerprint: int


class Stage(enum.Enum):
    """The values are stored in checkpoints."""

    OPEN = "open"
    EXHAUSTED = "exhausted"
    # By a `break` or a `return`.
    LEFT = "left"
    # By an exception, such as that of `sys.exit`.
    FAILED = "failed"
    # The loop around it has moved on, while the script still holds its iterator.
    OVERTAKEN = "overtaken"
    # Another loop has begun before this one was asked for an item.
    UNREAD = "unread"
    # It is on the way to where the last attempt was, and has not found its item yet.
    SEEKING = "seeking"
    # An earlier attempt has finished it.
    SKIPPED = "skipped"


class StoredLoop(TypedDict):
    name: tuple[str, int, int]
    siblings: StoredSiblings
    stage: str
    index: int
    length: int | None
    # Of a range.
    first_value: int | None
    start: Note | None
    item: Item


@dataclass(eq=False)
class Loop:
    name: Name
    siblings: Siblings
    feed: Feed
    # A resume could find its way here, so its safe points count.
    can_be_found: bool
    stage: Stage = Stage.OPEN
    start: Note | None = None
    first_value: int | None = None
    # Both from its first fetch on.
    readers: Readers | None = None
    variables: Variables | None = None
    # Of the current item. Only some items are noted, since that takes longer than a small step.
    index: int = -1
    item: Item | None = None
    step_at_item: int = 0
    children: Siblings | None = None
    # The model has run in this item, outside the inner loops that train.
    model_has_run: bool = False
    # The index and the step from which its steps per item are counted. None within an item that a resume has cut short.
    counted_from: tuple[int, int] | None = None
    # Where this attempt has entered it.
    first_step: int = 0
    has_trained: bool = False
    has_safe_points: bool = False
    has_children: bool = False
    has_training_children: bool = False

    @property
    def is_open(self) -> bool:
        return self.stage in (Stage.OPEN, Stage.SEEKING)

    @property
    def is_unread(self) -> bool:
        return self.readers is None

    @property
    def may_hold_training_loop(self) -> bool:
        return self.index < 0 or self.has_training_children or (self.has_children and not self.has_trained)

    def read_variables(self) -> StoredVariables | None:
        return None if self.variables is None else self.variables.read(has_ended=not self.is_open)

    def stored(self) -> StoredLoop:
        assert self.item is not None
        return StoredLoop(
            name=(self.name.site, self.name.turn, self.name.order),
            siblings=self.siblings.stored(),
            stage=self.stage.value,
            index=self.index,
            length=self.feed.length,
            first_value=self.first_value,
            start=self.start,
            item=self.item,
        )
