"""Lets all ranks exchange a small message before they save sharded state. We call that a meeting.

The messages go through the relay, a thread on rank 0, and not through the process group. If the other ranks have died,
or have left the loop in another way, the relay says so. A collective would leave the rank stuck instead.
"""

import dataclasses
import pickle
import threading
from typing import Any

from ddpjob.session.group import Group
from ddpjob.snapshots.peers import News, Peers
from ddpjob.snapshots.relay import CompleteSet, LostSet, Part, Place, Relay


class Meetings:
    def __init__(self, group: Group) -> None:
        """Collective."""
        self._everyone = frozenset(range(group.size))
        self._place: Place | None = None
        self._answer: CompleteSet | LostSet | None = None
        # Of the latest place alone.
        self._turns: dict[Place, int] = {}
        self._is_cut_off = False
        self._heard = threading.Condition()
        door = group.decide(0, lambda: Relay(group.size, is_one_node=group.size == group.local_size).door)
        self.peers = Peers(door, group.rank, self._hear)

    @property
    def has_lost_a_rank(self) -> bool:
        """That is why the last meeting has failed."""
        return self._is_cut_off or (isinstance(self._answer, LostSet) and self._answer.has_ended)

    def meet(self, place: Place, purpose: str, word: Any = None, seconds: float | None = None) -> list[Any] | None:
        """Every rank's word. None unless all have come to this place for this purpose, within `seconds`."""
        with self._heard:
            self._place, self._answer = self._next_turn(place), None
            self.peers.send(Part(self._place, self._everyone, pickle.dumps((purpose, word))))
            self._heard.wait_for(lambda: self._answer is not None or self._is_cut_off, seconds)
            answer, self._place = self._answer, None
        said: list[tuple[str | None, Any]] = (
            [pickle.loads(part) for part in answer.parts] if isinstance(answer, CompleteSet) else []
        )
        return [theirs for _, theirs in said] if {why for why, _ in said} == {purpose} else None

    def stay_away(self, place: Place) -> None:
        """So that the others do not wait for this rank."""
        self.peers.send(Part(self._next_turn(place), frozenset(), pickle.dumps((None, None))))

    def _next_turn(self, place: Place) -> Place:
        self._turns = {place: self._turns.get(place, -1) + 1}
        return dataclasses.replace(place, turn=self._turns[place])

    def _hear(self, news: News) -> None:
        with self._heard:
            if news is None:
                self._is_cut_off = True
            elif isinstance(news, CompleteSet | LostSet) and news.place == self._place:
                self._answer = news
            self._heard.notify_all()
