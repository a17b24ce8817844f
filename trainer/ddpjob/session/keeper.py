"""The keeper holds a worker's snapshots, writes them to storage as checkpoints, and writes `metrics.jsonl`.

In a job the node's agent does that, so the snapshots survive the worker. Under plain `python` or `torchrun` there is no
agent, and threads of the worker do it instead.
"""

import abc
import contextlib
import os
import select
import socket
import sys
import threading
import time
from collections.abc import Sequence

from ddpjob.session.agent_link import AgentLink, has_agent
from ddpjob.snapshots.board import Board
from ddpjob.snapshots.committer import Committer
from ddpjob.snapshots.marks import MarkFile
from ddpjob.snapshots.slots import Slot, State, any_pinned, any_stuck
from ddpjob.storage.volume import Volume, silence_at
from ddpjob.trackers.followers import FINISH_SECONDS
from ddpjob.trackers.recorder import Recorder
from ddpjob.wire.channel import Expected, Message
from ddpjob.wire.counters import Counters
from ddpjob.wire.messages import (
    Capabilities,
    CommitShares,
    Done,
    FlushLines,
    HeldShare,
    Hello,
    NodeDoor,
    OpenRescue,
    OpenShards,
    Recording,
    SendCopies,
    ShardsOpened,
    StartCommit,
)

_LINES_SECONDS = 10


class Keeper(abc.ABC):
    # Its slots are still there after the worker has died. Otherwise only a commit is worth a snapshot.
    outlives_worker: bool
    # The shares of sharded snapshots that its node had when the run began, and where they can be read.
    held: Sequence[HeldShare] = ()
    door: NodeDoor | None = None
    # What the node has allocated for another node's copies.
    copy_bytes = 0
    # Only an agent has these: where a node's ranks divide a copy and leave their marks, and where it asks for a rescue.
    board: Board | None = None
    marks: MarkFile | None = None
    bell: socket.socket | None = None

    def __init__(self, volume: Volume, counters: Counters, slots: list[Slot]) -> None:
        self.volume = volume
        self.counters = counters
        self.slots = slots
        self._was_stuck = False
        counters.note_progress()

    @abc.abstractmethod
    def tell(self, message: Message) -> None:
        """For the job's status, where there is a job."""

    @abc.abstractmethod
    def record(self, recording: Recording) -> int:
        """Returns the pipe for the lines of metrics.jsonl."""

    @abc.abstractmethod
    def wait_for_lines(self) -> bool:
        """Until what the pipe holds is in metrics.jsonl. False if the volume takes too long."""

    @abc.abstractmethod
    def start_commit(self) -> None:
        """Of the slots that are pinned."""

    @abc.abstractmethod
    def close(self, commits_provisional: bool) -> None:
        """The worker is about to exit."""

    @abc.abstractmethod
    def rank_slots(self, local_rank: int) -> list[Slot]:
        """For sharded state, two that are this rank's alone."""

    def use_rank_slots(self, local_rank: int) -> None:
        """From here on they are `slots`."""
        if (own := self.rank_slots(local_rank)) != self.slots:
            Keeper.let_go(self)
            self.slots += own

    @abc.abstractmethod
    def send_copies(self, door: NodeDoor) -> None:
        """Of the node's slots that are pinned for that."""

    @abc.abstractmethod
    def commit_shares(self, set_id: str, ranks: list[int]) -> None:
        """Some of `held`."""

    def commit_provisional(self) -> None:
        """The script has gone on to its next run, so it has left its last loop in good order."""
        self.wait_for_commits()
        left = [slot for slot in self.slots if slot.state is State.PROVISIONAL]
        if last := max(left, key=lambda slot: slot.label.stamp.time, default=None):
            last.confirm()
            last.pin_for_step(True)
            self.start_commit()
            self.wait_for_commits()

    def let_go(self) -> None:
        """After `close`, in a worker that lives on."""
        while self.slots:
            os.close(self.slots.pop().file)

    @property
    def committing(self) -> bool:
        return any_pinned(self.slots)

    def wait_for_commits(self, gives_up: bool = False) -> bool:
        """A commit counts as progress while it moves. With `gives_up`, one that is stuck ends the wait with False."""
        while self.committing:
            if not any_stuck(self.slots):
                self.counters.note_progress()
            else:
                if not self._was_stuck:
                    self._was_stuck = True
                    self._say_stuck()
                if gives_up:
                    return False
            time.sleep(0.001)
        self._was_stuck = False
        return True

    @abc.abstractmethod
    def _say_stuck(self) -> None:
        """Not through the log, whose file is on that volume."""


def keeper_for(call: str, rank: int, volume: Volume, steps_before: int) -> Keeper:
    return AgentKeeper(call, rank, volume, steps_before) if has_agent() else OwnKeeper(volume)


class AgentKeeper(Keeper):
    outlives_worker = True

    def __init__(self, call: str, rank: int, volume: Volume, steps_before: int) -> None:
        capabilities = Capabilities(resumes=True, pauses=True)
        self._link = AgentLink(Hello(str(volume.store.folder.parent), rank, capabilities, call, steps_before))
        super().__init__(volume, self._link.counters, [Slot(file) for file in self._link.slot_files])
        self.held, self.door = self._link.held, self._link.door
        self._rank_slots: list[Slot] = []
        board, marks, bell = self._ask_for_files(OpenRescue(), Done)[1]
        self.board, self.marks, self.bell = Board(board), MarkFile(marks), socket.socket(fileno=bell)
        self.bell.settimeout(None)  # whatever default the script has set

    def rank_slots(self, local_rank: int) -> list[Slot]:
        if not self._rank_slots:
            opened, files = self._ask_for_files(OpenShards(local_rank), ShardsOpened)
            self._rank_slots, self.door, self.copy_bytes = list(map(Slot, files)), opened.door, opened.copy_bytes
        return self._rank_slots

    def send_copies(self, door: NodeDoor) -> None:
        self._link.channel.ask(SendCopies(door), Done)

    def commit_shares(self, set_id: str, ranks: list[int]) -> None:
        self._link.channel.ask(CommitShares(set_id, ranks), Done)

    def tell(self, message: Message) -> None:
        self._link.tell(message)

    def record(self, recording: Recording) -> int:
        (pipe,) = self._ask_for_files(recording, Done)[1]
        return pipe

    def wait_for_lines(self) -> bool:
        self.tell(FlushLines())
        answer = select.poll()
        answer.register(self._link.channel.socket, select.POLLIN)
        with contextlib.suppress(EOFError):
            return bool(answer.poll(_LINES_SECONDS * 1000) and self._link.channel.receive())
        return False

    def start_commit(self) -> None:
        self.tell(StartCommit())

    def close(self, commits_provisional: bool) -> None:
        """The agent finishes the commits, and confirms a provisional snapshot once all its workers have succeeded."""

    def let_go(self) -> None:
        super().let_go()
        assert self.board and self.marks and self.bell
        os.close(self.board.file)
        os.close(self.marks.file)
        self.bell.close()
        self._link.channel.close()

    def _ask_for_files(self, question: Message, kind: type[Expected]) -> tuple[Expected, list[int]]:
        answer, files = self._link.channel.ask(question, kind)
        for file in files:
            os.set_inheritable(file, False)
        return answer, files

    def _say_stuck(self) -> None:
        """The agent does that."""


class OwnKeeper(Keeper):
    """Under plain `python` and `torchrun`."""

    outlives_worker = False

    def __init__(self, volume: Volume) -> None:
        super().__init__(volume, Counters(), [Slot.create(), Slot.create()])
        self._committer = Committer(self.slots, volume)
        self._recorder = Recorder(volume.warn)

    def tell(self, message: Message) -> None:
        """Nobody listens."""

    def rank_slots(self, local_rank: int) -> list[Slot]:
        return self.slots

    def send_copies(self, door: NodeDoor) -> None:
        """No node has a door."""

    def commit_shares(self, set_id: str, ranks: list[int]) -> None:
        """It holds none."""

    def record(self, recording: Recording) -> int:
        return self._recorder.begin(recording)

    def wait_for_lines(self) -> bool:
        written = threading.Event()
        self._recorder.flush(then=written.set)
        return written.wait(_LINES_SECONDS)

    def start_commit(self) -> None:
        self._committer.wake()

    def close(self, commits_provisional: bool) -> None:
        self.wait_for_commits()
        if commits_provisional:
            self._committer.commit_newest(confirm=True)
            self.wait_for_commits()
        self._recorder.end(wait_seconds=FINISH_SECONDS + 2)

    def _say_stuck(self) -> None:
        print(f"ddpjob: {silence_at(self.volume.store.folder)}", file=sys.stderr, flush=True)
