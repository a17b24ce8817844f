"""An agent hears only its own processes, outlives their mistakes, and is not replaced without limit."""

import os
import signal
import sys

import pytest

from ddpjob.wire import messages
from ddpjob.wire.channel import Channel
from support.local import write_script
from support.waiting import wait_for

CONNECT = """
import os, pathlib, struct, subprocess, sys, time
from ddpjob.wire import messages
from ddpjob.wire.channel import SOCKET_VARIABLE, Channel
def connect():
    return Channel.connect(os.environ[SOCKET_VARIABLE])
def ask():
    return connect().ask(messages.FlushLines(), messages.Done)
"""


def start_command(start, folder, text, **spec):
    return start(command=[sys.executable, write_script(folder, CONNECT + text)], **spec)


def test_an_agent_answers_an_orphan_of_its_job_and_not_another_process_of_the_same_user(start, tmp_path):
    script = """
if not os.fork():
    os.setsid()
    parent = os.getpid()
    if os.fork():
        os._exit(0)
    while os.getppid() == parent:
        time.sleep(0.01)
    ask()
    print("answered at", os.environ[SOCKET_VARIABLE], ".")
time.sleep(1000)
"""
    run = start_command(start, tmp_path, script)
    name = wait_for(lambda: run.printed.partition("answered at ")[2].partition(" .")[0], run.describe)
    with pytest.raises((EOFError, ConnectionError)):
        Channel.connect(name).ask(messages.FlushLines(), messages.Done)


def test_a_malformed_message_costs_only_its_connection(start, tmp_path):
    script = """
for body in (b'{"event": "hello"}', b'{"event": "novel"}', b'{"event": []}', b"[]", b"\\xff", b"", b"[" * 10**5):
    channel = connect()
    channel.socket.sendall(struct.pack("<I", len(body)) + body)
    assert channel.socket.recv(1) == b""
ask()
"""
    run = start_command(start, tmp_path, script)
    status = run.succeeds()
    assert (status["attempt"], status["podsNamed"]) == (1, 1)
    assert run.printed.count("has sent its agent a message that is") == 7


def test_an_exception_in_the_handler_ends_the_attempt_and_not_the_agent(start, tmp_path):
    script = """
if os.environ["DDPJOB_ATTEMPT"] == "1":
    # The agent looks for a placeholder's RANK, and this one has none.
    code = f"from ddpjob.wire import channel, messages; c = channel.Channel.connect({os.environ[SOCKET_VARIABLE]!r}); "
    code += "c.send(messages.Placeholder()); c.socket.recv(1)"
    subprocess.run([sys.executable, "-c", code], env={"PYTHONPATH": os.environ.get("PYTHONPATH", "")})
    time.sleep(1000)
"""
    status = start_command(start, tmp_path, script).succeeds()
    assert (status["restarts"], status["podsNamed"]) == (1, 1)
    assert "KeyError: 'RANK'" in status["lastFailure"]["message"]


def test_an_agent_that_crashes_counts_toward_max_restarts(start, tmp_path):
    script = 'print("attempt", os.environ["DDPJOB_ATTEMPT"], "has begun"); time.sleep(1000)'
    run = start_command(start, tmp_path, script, failurePolicy={"maxRestarts": 1})
    for attempt in (1, 2):
        wait_for(lambda line=f"attempt {attempt} has begun": line in run.printed, run.describe)
        os.kill(next(pid for pid, name in run.processes().items() if name == "ddpjob-agent"), signal.SIGABRT)
    status = run.fails()
    assert (status["reason"], status["lastFailure"]["reason"]) == ("RestartLimitExceeded", "AgentCrashed")
