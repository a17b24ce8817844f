"""Checks that all ranks have the same weights and optimizer state, since a snapshot stores only one rank's copy.

The ranks send checksums to the relay, a thread on rank 0 that compares them. Under `ddpjob.init`, a difference in an
object that was given to `run.prepare` fails the job. Any other object that differs is from then on saved for each rank,
because that may be intended: local SGD differs on purpose, and so does a best score that only rank 0 updates.
"""

import collections
import logging
import threading
from collections.abc import Callable, Mapping
from typing import Protocol

from ddpjob.errors import Error
from ddpjob.session.extras import Extras
from ddpjob.session.group import Group
from ddpjob.session.registry import Registry
from ddpjob.session.shards.course import Course
from ddpjob.snapshots.comparisons import Difference, Digests, Moment, Outcome, Verdict
from ddpjob.state import replica_digests
from ddpjob.state.apart import apart_key
from ddpjob.state.capture import FIRST_CALL
from ddpjob.state.cursor import Cursor
from ddpjob.state.frozen import FrozenPart
from ddpjob.state.keys import Key, Kind

# Of one object, for all ranks together. Rank 0 holds the parts in memory several times over.
MAX_APART_BYTES = 2**29
_VERDICTS_KEPT = 16
_RANKS_SHOWN = 4


class Owner(Protocol):
    """The part of `Session` that its savers use."""

    call: str
    course: Course
    cursor: Cursor
    extras: Extras
    group: Group
    registry: Registry
    log: logging.Logger
    # It has resumed from a snapshot that was taken after the fault.
    was_rescued: bool

    @property
    def frozen_parts(self) -> Mapping[Key, FrozenPart]: ...

    def admit(self, reason: str, is_news: bool = True) -> None: ...


class Replicas:
    def __init__(self, session: Owner, send: Callable[[Digests], None]) -> None:
        self.must_be_equal = session.call == FIRST_CALL
        # Why the job must fail. Nothing is saved any more.
        self.failure: str | None = None
        # Differences that the training thread has yet to act on.
        self.news: collections.deque[tuple[int, Difference]] = collections.deque()
        self._session = session
        self._send = send
        self._offered: Moment | None = None
        self._verdicts: dict[Moment, Verdict] = {}
        self._is_cut_off = False
        self._heard = threading.Condition()

    @property
    def apart(self) -> frozenset[str]:
        """The objects that are known to differ, and so are compared no more."""
        return frozenset(map(str, self._session.registry.differing))

    def offer(self, moment: Moment) -> None:
        """Sends this rank's digests, and waits for nobody."""
        if moment != self._offered:
            registry, self._offered = self._session.registry, moment
            self._send(Digests(moment, replica_digests.digests_of(registry.objects, registry.differing)))

    def wait(self, seconds: float) -> None:
        """For the verdict on the last offer."""
        with self._heard:
            self._heard.wait_for(
                lambda: self._offered is None or self._offered in self._verdicts or self._is_cut_off,
                min(seconds, threading.TIMEOUT_MAX),
            )

    def verdict_at(self, moment: Moment) -> Verdict | None:
        return self._verdicts.get(moment)

    def hear(self, verdict: Verdict, before_waking: Callable[[Verdict], None]) -> None:
        """In the relay's listener."""
        fatal = [each for each in verdict.differences if self._is_fatal(each)]
        if fatal and self.failure is None:
            self.failure = explain(verdict.moment.step, fatal)
        self.news.extend((verdict.moment.step, each) for each in verdict.differences)
        before_waking(verdict)
        with self._heard:
            self._verdicts[verdict.moment] = verdict
            if len(self._verdicts) > _VERDICTS_KEPT:
                del self._verdicts[min(self._verdicts)]
            self._heard.notify_all()

    def cut_off(self) -> None:
        with self._heard:
            self._is_cut_off = True
            self._heard.notify_all()

    def vouches(self, verdict: Verdict) -> bool:
        """Whether rank 0's state up to that moment may be stored. Ranks that end at different steps have no equals."""
        is_uneven = verdict.outcome is Outcome.UNEVEN and verdict.moment.has_left
        return self.failure is None and (verdict.outcome is Outcome.COMPARED or is_uneven)

    def act(self) -> None:
        """Raises Error for a difference that must not be."""
        if self.failure is not None:
            raise Error(self.failure)
        self.act_on_the_rest()

    def act_on_the_rest(self) -> None:
        """On the differences that are allowed."""
        while self.news and self.failure is None:
            self._set_apart(*self.news.popleft())

    def admit_unkept(self, verdict: Verdict) -> None:
        """The last state of a loop is stored, though not every rank knew yet that it must bring its own."""
        self._session.admit(
            f"{_where(verdict.differences[0])} only as the loop ended, at step {verdict.moment.step}, so a resume "
            "from there gives every rank rank 0's"
        )

    def _is_fatal(self, difference: Difference) -> bool:
        return self.must_be_equal and Key.parse(difference.key).kind is not Kind.REGISTERED

    def _set_apart(self, step: int, difference: Difference) -> None:
        session, key = self._session, Key.parse(difference.key)
        registry = session.registry
        if key in registry.differing or key not in registry.objects:
            return
        is_first = not registry.differing
        own = registry.set_apart(key)
        if replica_digests.bytes_in(own.state_dict()) * session.group.size > MAX_APART_BYTES:
            del registry.own[apart_key(key)]
            session.admit(
                f"{_where(difference)}, and {key} is too large to keep for each rank. A resume gives all of them one "
                "rank's",
                is_news=session.group.is_main,
            )
        elif is_first and not self.must_be_equal and session.group.is_main:
            session.log.warning(
                "%s at step %d. Each rank's own is saved from now on, so a resume stays exact. Unless the replicas are "
                "meant to differ, as in local SGD, check that the gradients are averaged, and that a scheduler gets "
                "the same values on all ranks",
                _where(difference),
                step,
            )


def _where(difference: Difference) -> str:
    odd, more = difference.odd_ranks[:_RANKS_SHOWN], len(difference.odd_ranks) - _RANKS_SHOWN
    ranks = f"rank{'s' * (len(odd) > 1)} {', '.join(map(str, odd))}" + (f" and {more} more" if more > 0 else "")
    return f"{difference.name} of {difference.key} differs between rank {difference.usual_rank} and {ranks}"


def explain(step: int, differences: list[Difference]) -> str:
    """A learning rate that differs is the cause of weights that do, so it is named too."""
    first = differences[0]
    settings = (each for each in differences if each.key.startswith("scheduler") or each.name.startswith("param_gr"))
    cause = next(settings, None)
    text = f"the replicas are not equal at step {step}: {_where(first)}"
    if cause is None:
        return (
            f"{text}. No checkpoint holds that state. Change weights, gradients and optimizers in the same way on "
            "every rank, and never under `if run.is_main` or by a rank's own batch. If the script does so already, "
            "a device computes wrongly or unlike the others: resume the job on other hardware."
        )
    return (
        f"{text}{'' if cause is first else f', and so does {cause.name} of {cause.key}'}. Step a scheduler and set a "
        "learning rate on every rank, and from a value that is the same on all of them, as in "
        "scheduler.step(run.gather(loss).mean())."
    )
