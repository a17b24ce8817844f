"""The agent's entry point: reads its configuration from the environment, prepares the node and runs the `Agent`."""

import asyncio
import os
import shutil
import signal
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from ddpjob.agent import metrics
from ddpjob.agent.client import wait_for_network
from ddpjob.agent.node import Agent
from ddpjob.agent.output import say
from ddpjob.agent.setup import workplace
from ddpjob.agent.spawn import processes
from ddpjob.errors import Error
from ddpjob.wire import protocol
from ddpjob.wire.protocol import AgentConfig


def main() -> None:
    config = protocol.decode(AgentConfig, os.environ.pop(protocol.CONFIG_VARIABLE))
    processes.set_name("ddpjob-agent")
    processes.adopt_orphans()
    # In a pod. pip or the bucket would fail the job, for a network that is only late.
    if config.token_file is not None and (config.requirements or config.output_uri):
        wait_for_network(config)
    with tempfile.TemporaryDirectory(prefix="ddpjob-", dir=config.scratch_dir, ignore_cleanup_errors=True) as scratch:
        code = asyncio.run(_run(config, Path(scratch)))
    sys.exit(code)


async def _run(config: AgentConfig, scratch_dir: Path) -> int:
    loop = asyncio.get_running_loop()
    loop.set_exception_handler(lambda _, context: _give_up(context.get("exception") or context["message"]))
    threading.excepthook = lambda failed: _give_up(failed.exc_value)
    problem = None
    try:
        workplace.prepare(config, scratch_dir)
    except Error as error:
        problem = str(error)
        say(problem)
    address = os.environ.pop(protocol.ADDRESS_VARIABLE)
    agent = Agent(config, sys.argv[1:], address, scratch_dir, problem)
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, agent.leave)
    try:
        metrics.serve(config, address, agent.readings)
    except OSError as error:
        say(f"cannot serve metrics on port {config.metrics_port}: {error.strerror}. Training goes on without them.")
    return await agent.run(_token_source(config, agent))


def _give_up(cause: object) -> NoReturn:
    """An agent that has lost a part of itself would leave its job Running for ever. One that ends is replaced."""
    details = "".join(traceback.format_exception(cause)) if isinstance(cause, BaseException) else cause
    say(f"the agent has failed, so this node gives up. This is a bug in ddpjob.\n{details}")
    os._exit(1)


def _token_source(config: AgentConfig, agent: Agent) -> Callable[[], str]:
    if (file := config.token_file) is not None:
        return lambda: Path(file).read_text().strip()
    token = sys.stdin.readline().strip()
    loop = asyncio.get_running_loop()

    def input_ended() -> None:
        loop.remove_reader(sys.stdin)
        agent.leave()
        if config.visitors_socket is not None:  # `ddpjob run` was killed, and has left its folder of sockets
            shutil.rmtree(Path(config.visitors_socket).parent, ignore_errors=True)

    loop.add_reader(sys.stdin, input_ended)
    return lambda: token
