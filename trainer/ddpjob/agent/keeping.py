"""What a node's workers lean on, and what outlives them: slots, commits and metrics.jsonl. Serves `training.host`."""

import contextlib
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from ddpjob.agent.attempt import Attempt
from ddpjob.agent.listener import Caller
from ddpjob.agent.output import say
from ddpjob.agent.spawn import launch
from ddpjob.agent.watch.hang import DUMP_SIGNALS
from ddpjob.agent.watch.worker import Trainee
from ddpjob.linux.memory import memory_file
from ddpjob.snapshots.committer import Committer, Volume
from ddpjob.snapshots.slots import Slot
from ddpjob.storage.store import Store
from ddpjob.trackers.recorder import Recorder, Recording
from ddpjob.wire.board import Board
from ddpjob.wire.channel import Message
from ddpjob.wire.protocol import AgentConfig, Checkpoint


class Hosting:
    def __init__(self, config: AgentConfig, on_commit: Callable[[], None]) -> None:
        self._config = config
        self.recorder = Recorder(say)
        self.volume = Volume(Store(Path(config.output_dir), config.keep), say)
        self.committer = Committer([Slot.create(), Slot.create()], self.volume, on_commit)

    @property
    def last_checkpoint(self) -> Checkpoint | None:
        last = self.volume.last
        return last and Checkpoint(last.step, last.path.removeprefix(f"{self._config.output_dir}/"))

    def hear(self, attempt: Attempt, caller: Caller, message: Message) -> None:
        trainee = caller.known_as if caller.known_as in attempt.trainees.values() else None
        match message["event"]:
            case "placeholder":
                attempt.start_worker(launch.environment_of(caller.pid))
            case "failing":
                attempt.note_failing(message)
                _answer(caller, {})
            case "hello" if attempt.busy:
                self._use_output(Path(message["output_dir"]))
                caller.known_as = self._welcome(attempt, caller, message["rank"])
            case "metrics" if trainee:
                trainee.metrics = message["values"]
            case "record" if trainee:
                inlet = self.recorder.begin(Recording(**message["recording"]))
                _answer(caller, {}, [inlet])
                os.close(inlet)
            case "flush":
                self.recorder.flush(then=lambda: _answer(caller, {}))
            case "commit":
                self.committer.wake()
            case "volume":  # the worker writes to the volume itself, or refuses to
                self.volume.problem = message["problem"]
                self.volume.last = Checkpoint(*message["last"]) if message["last"] else self.volume.last
            case "paused" if trainee:
                attempt.paused = True
            case "gone" if trainee:
                trainee.left_at = time.monotonic()

    def _use_output(self, folder: Path) -> None:
        """A script may choose its own folder. Snapshots belong to the folder that they were taken for."""
        store = Store(folder, self._config.keep)
        if store.folder != self.volume.store.folder:
            self.committer.commit_and_clear()
            self.volume.store, self.volume.last = store, None

    def _welcome(self, attempt: Attempt, caller: Caller, rank: int) -> Trainee:
        board_file, stack_file = memory_file("ddpjob-board"), memory_file("ddpjob-stack")
        try:
            trainee = Trainee(rank, caller.pid, Board(board_file), stack_file)
            attempt.welcome(trainee)
            slots = [slot.file for slot in self.committer.slots]
            _answer(caller, {"dump_signals": DUMP_SIGNALS}, [board_file, stack_file, *slots])
        finally:
            os.close(board_file)
        return trainee


def _answer(caller: Caller, message: Message, files: Sequence[int] = ()) -> None:
    with contextlib.suppress(OSError):  # it has died, which we hear of next
        caller.channel.send(message, files)
