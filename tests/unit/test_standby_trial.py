import subprocess
import sys

PROGRAM = """
import socket
from ddpjob.agent.spawn.standby.record import Record
from ddpjob.agent.spawn.standby.trial import Trials, Verdict
from ddpjob.wire.channel import Channel

(lifeline, warm), (ours, trial) = socket.socketpair(), socket.socketpair()
Channel(trial).send(Verdict(None))
warm.send(b"an order for the trial")
Trials(Record(), ".", lifeline)._await(0, Channel(ours))
"""


def test_a_standby_that_wakes_late_leaves_its_successor_alive():
    """In a session of its own, since the mistake would kill its whole group."""
    assert subprocess.run([sys.executable, "-c", PROGRAM], start_new_session=True).returncode == 0
