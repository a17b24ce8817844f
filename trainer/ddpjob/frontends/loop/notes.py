"""The hooks that the loop calls at each moment that matters to a resume, such as the top of an epoch.

Here they do nothing, which suits Hogwild, since its result is not exact anyway. `epoch_notes.py` has the subclass that
an ordinary worker uses.
"""

from collections.abc import Callable

from ddpjob.frontends.loop.data.loaders import TrainingLoader
from ddpjob.frontends.loop.data.sources import Batches
from ddpjob.frontends.loop.loose_loops import Draws


class Notes:
    # The state is from the middle of this epoch, and the script has not asked for its batch yet.
    is_on_way_back = False

    def before_loop(self) -> None:
        """Of every loop, also of one that an earlier attempt has finished."""

    def begin_loop(self, has_more: bool) -> None:
        """Collective. Restores the state, unless that must wait for the inner loop."""

    def watch_draws(self) -> Draws:
        """For a loop over epochs that is about to begin."""
        return Draws()

    def at_top(self) -> None:
        """Of an epoch. Collective."""

    def at_end(self) -> None:
        """Of a loop that ends in the middle of an epoch. Collective."""

    def at_break(self, has_next_epoch: bool) -> None:
        """Or at an exception, which may be one rank's alone."""

    def is_only_a_look(self) -> bool:
        """On the way back: the line that asks for a batch made no step the first time."""
        return False

    def was_only_a_look(self) -> None:
        """The last pass was left at its first batch."""

    def arrive(self) -> None:
        """Ends the way back. Collective."""

    def open_pass(self, loader: TrainingLoader, open_batches: Callable[[], Batches]) -> Batches:
        return open_batches()

    def after_safe_point(self) -> None:
        """Of a batch."""
