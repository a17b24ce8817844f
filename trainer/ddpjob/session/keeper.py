"""What a worker leans on to keep its state: its agent, or under plain `python` and `torchrun` a thread of its own."""

import contextlib
import faulthandler
import os
import select
import threading
import time

from ddpjob.snapshots.committer import Committer, Volume
from ddpjob.snapshots.slots import Slot, any_pinned
from ddpjob.trackers.followers import FINISH_SECONDS
from ddpjob.trackers.recorder import Recorder, Recording
from ddpjob.wire.board import Board
from ddpjob.wire.channel import SOCKET_VARIABLE, Channel, Message

_LINES_SECONDS = 10


class Host:
    def __init__(self, rank: int, volume: Volume) -> None:
        self._channel: Channel | None = None
        self._committer: Committer | None = None
        if name := os.environ.get(SOCKET_VARIABLE):
            self._channel = Channel.connect(name)
            self._channel.send({"event": "hello", "rank": rank, "output_dir": str(volume.store.folder.parent)})
            welcome, (board_file, stack_file, *slot_files) = self._channel.receive()
            for file in (board_file, stack_file, *slot_files):
                os.set_inheritable(file, False)
            for number, all_threads in zip(welcome["dump_signals"], (False, True), strict=True):
                faulthandler.register(number, stack_file, all_threads=all_threads)
            self.board, self.slots = Board(board_file), [Slot(file) for file in slot_files]
        else:
            self.board, self.slots = Board(), [Slot.create(), Slot.create()]
            self._committer = Committer(self.slots, volume)
        self._warn = volume.warn
        self._recorder: Recorder | None = None
        self.board.note_progress()

    @property
    def has_agent(self) -> bool:
        return self._channel is not None

    def tell(self, message: Message) -> None:
        if self._channel is not None:
            with contextlib.suppress(OSError):  # without its agent, a worker is about to be killed
                self._channel.send(message)

    def record(self, recording: Recording) -> int:
        """Returns the pipe for the lines of metrics.jsonl."""
        if self._channel is None:
            self._recorder = Recorder(self._warn)
            return self._recorder.begin(recording)
        self._channel.send({"event": "record", "recording": vars(recording)})
        (pipe,) = self._channel.receive()[1]
        os.set_inheritable(pipe, False)
        return pipe

    def wait_for_lines(self) -> bool:
        """Until what the pipe holds is in metrics.jsonl. False if the volume takes too long."""
        if self._recorder is not None:
            written = threading.Event()
            self._recorder.flush(then=written.set)
            return written.wait(_LINES_SECONDS)
        assert self._channel is not None
        self.tell({"event": "flush"})
        answer = select.poll()
        answer.register(self._channel.socket, select.POLLIN)
        with contextlib.suppress(EOFError):
            return bool(answer.poll(_LINES_SECONDS * 1000) and self._channel.receive())
        return False

    def close(self) -> None:
        if self._recorder is not None:
            self._recorder.end(wait_seconds=FINISH_SECONDS + 2)

    def start_commit(self) -> None:
        if self._committer is not None:
            self._committer.wake()
        self.tell({"event": "commit"})

    def commit_provisional(self) -> None:
        """An agent does this by itself, once its workers have succeeded."""
        if self._committer is not None:
            self._committer.commit_newest(confirm=True)

    @property
    def committing(self) -> bool:
        return any_pinned(self.slots)

    def wait_for_commits(self) -> None:
        while self.committing:
            self.board.note_progress()
            time.sleep(0.001)
