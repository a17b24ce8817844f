"""The cursor is a run's position: its step, its loop, its epoch, and how far it has read in that epoch."""

from dataclasses import dataclass


@dataclass
class Cursor:
    """Under `ddpjob.init`, all that is random follows from this."""

    seed: int
    # The job's workers at its first start, which fix the default global batch.
    full_size: int
    step: int = 0
    # Which of the script's `run.epochs` and `run.steps` loops, and the step at which it began.
    loop: int = 0
    loop_start: int = 0
    epoch: int = 0
    # Samples of this epoch that finished steps have used.
    position: int = 0

    def reach_loop(self, index: int) -> None:
        if index > self.loop:
            self.loop, self.loop_start, self.epoch, self.position = index, self.step, 0, 0

    def next_epoch(self) -> None:
        self.epoch, self.position = self.epoch + 1, 0
