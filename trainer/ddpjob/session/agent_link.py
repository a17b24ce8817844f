"""A worker's connection to its agent, the ddpjob process that runs the workers of a node.

Through it the worker sends messages, and gets the shared memory for its snapshots and its progress counters.
"""

import contextlib
import faulthandler
import os
import signal
import threading
from typing import ClassVar

from ddpjob.wire import own_stack
from ddpjob.wire.channel import SOCKET_VARIABLE, Channel, Message
from ddpjob.wire.counters import Counters
from ddpjob.wire.messages import Hello, Welcome

# An interpreter with torch takes a while to end, and that is no stall.
EXIT_SECONDS = 30


def has_agent() -> bool:
    return bool(os.environ.get(SOCKET_VARIABLE))


class AgentLink:
    # The agent listens to a worker's last link alone.
    latest: ClassVar["AgentLink | None"] = None
    # From a front end that cannot protect the script. The observer passes it on.
    why_watched: ClassVar[str | None] = None

    def __init__(self, hello: Hello) -> None:
        self.channel = Channel.connect(os.environ[SOCKET_VARIABLE])
        welcome, files = self.channel.ask(hello, Welcome)
        for file in files:
            os.set_inheritable(file, False)
        self.held, self.door, self.scratch_dir = welcome.held, welcome.door, welcome.scratch_dir
        counters_file, stack_file, *self.slot_files = files
        self._stack_file: int = stack_file
        for number, all_threads in zip(welcome.dump_signals, (False, True), strict=True):
            if AgentLink.latest is None and threading.current_thread() is threading.main_thread():
                # An ending interpreter puts this back. By default the signal would then kill it.
                signal.signal(number, signal.SIG_IGN)
            faulthandler.register(number, stack_file, all_threads=all_threads)
        own_stack.offer(os.getpid())
        self.counters = Counters(counters_file)
        os.close(counters_file)
        if AgentLink.latest is not None:
            os.close(AgentLink.latest._stack_file)
        AgentLink.latest = self

    def tell(self, message: Message) -> None:
        with contextlib.suppress(OSError):  # without its agent, a worker is about to be killed
            self.channel.send(message)
