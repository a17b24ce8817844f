import contextlib
import signal
import socket
import subprocess
import sys

import pytest

from ddpjob.agent import neighbours
from ddpjob.wire.protocol import Neighbour
from support.waiting import wait_for

ECHO = "from ddpjob.agent.neighbours import Echo; print(Echo('127.0.0.1').port, flush=True); input()"


@pytest.fixture
def watched(monkeypatch):
    """Another process that answers as node 1, and a watch that also has a node 2 whose port is closed."""
    monkeypatch.setattr(neighbours, "_PING_SECONDS", 0.05)
    monkeypatch.setattr(neighbours, "UNANSWERED_SECONDS", 0.3)
    watch = neighbours.Neighbours(lambda: None)
    process = subprocess.Popen([sys.executable, "-c", ECHO], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    with process, socket.socket() as closed:
        try:
            closed.bind(("127.0.0.1", 0))
            port = int(process.stdout.readline())
            watch.watch([Neighbour(1, "127.0.0.1", port), Neighbour(2, *closed.getsockname())])
            wait_for(lambda: watch.that_are("answers") == (1,), "an answer")
            yield watch, process, port
        finally:
            watch.watch([])
            process.kill()


def test_a_frozen_neighbour_is_told_from_a_dead_one_and_one_that_never_answered_is_neither(watched):
    watch, process, _ = watched
    for number, state in ((signal.SIGSTOP, "unanswered"), (signal.SIGCONT, "answers"), (signal.SIGKILL, "closed")):
        process.send_signal(number)
        wait_for(lambda state=state: watch.that_are(state) == (1,), state)
    assert watch.that_are("unanswered") == ()


def test_callers_that_never_hang_up_are_dropped_and_a_neighbour_calls_again(watched):
    watch, process, port = watched
    with contextlib.ExitStack() as stack:
        callers = [stack.enter_context(socket.create_connection(("127.0.0.1", port), 30)) for _ in range(40)]
        assert callers[0].recv(1) == b""
        process.send_signal(signal.SIGSTOP)
        wait_for(lambda: watch.that_are("unanswered") == (1,), "silence")
        process.send_signal(signal.SIGCONT)
        wait_for(lambda: watch.that_are("answers") == (1,), "an answer")
