"""Turns a hang into an error when one rank has skipped a batch that the other ranks have trained on.

The others would wait for that rank's gradients. The error names the rank and the step.
"""

from ddpjob.errors import Error
from ddpjob.frontends.guard.loops import Loop
from ddpjob.session.session import Session


class Skips:
    """Ranks that skip equally many batches stay in step. So they are compared only when a loop has ended."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._has_gradient = False
        # By site, the step in which this rank has first skipped an item of the loop that is open there.
        self._first: dict[str, int] = {}

    def note_gradient(self, *_: object) -> None:
        self._has_gradient = True
        self._session.stopwatch.own_time.pause()

    def end_item(self, loop: Loop) -> None:
        session, site = self._session, loop.name.site
        if loop.index < 0:
            self._first.pop(site, None)
        elif not self._has_gradient and session.cursor.step == loop.step_at_item:
            self._first.setdefault(site, session.cursor.step + 1)
        self._has_gradient = False
        session.extras.end_of_passes()

    def after_step(self) -> None:
        self._session.extras.end_of_passes()
        self._session.lockstep.start()

    def end_loop(self, loops: list[Loop], is_exhausted: bool) -> None:
        """Of the last of `loops`, which has trained."""
        session, loop = self._session, loops[-1]
        session.lockstep.passes(str([*(each.index for each in loops[:-1]), loop.name.site, loop.name.turn]))
        step = self._first.pop(loop.name.site, None)
        if is_exhausted and step is not None and (waiting := session.lockstep.rank_left_waiting()) is not None:
            raise Error(
                f"rank {session.group.rank} has skipped a batch in step {step}, in the loop in {loop.name.site}, and "
                f"has trained on fewer than rank {waiting}, which waits for it. Let all ranks skip together: "
                "all-reduce the condition, and skip if it holds on any rank."
            )
