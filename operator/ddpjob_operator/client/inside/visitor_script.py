"""Runs where a job's agent runs, and reaches its socket for a client that cannot.

    SOCKET                      joins standard input and output to the agent
    SOCKET RANK COMMAND...      becomes the command, in that rank's folder and with its node's variables

A pod gets this file's text, since its image may be older than the client. So it imports nothing of ours.
"""

import json
import os
import select
import signal
import socket
import sys


def _relay(agent: socket.socket) -> None:
    while True:
        source = select.select([0, agent.fileno()], [], [])[0][-1]
        if not (data := os.read(source, 2**16)):
            return
        if source == 0:
            agent.sendall(data)
        else:
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()


def _become(agent: socket.socket, rank: int, command: list[str]) -> None:
    agent.sendall(json.dumps({"about": "workplace", "ranks": [rank]}).encode() + b"\n")
    reply = json.loads(agent.makefile().readline())
    os.chdir(reply["folder"])
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, {**reply["environment"], "TERM": os.environ.get("TERM", "dumb")})
    except OSError as error:
        print(f"ddpjob: error: cannot run {command[0]!r}: {error.strerror}", file=sys.stderr)
        sys.exit(127)


def _main() -> None:
    agent, rest = socket.socket(socket.AF_UNIX), sys.argv[2:]
    if agent.connect_ex(sys.argv[1]):
        problem = "this node's agent takes no visitors. It is starting or gone, or is of an earlier release"
        if rest:
            sys.exit(f"ddpjob: error: {problem}")
        print(json.dumps({"problem": problem}), flush=True)
        sys.stdin.readline()  # or the question would find the connection closed
    elif rest:
        _become(agent, int(rest[0]), rest[1:])
    else:
        _relay(agent)


if __name__ == "__main__":
    _main()
