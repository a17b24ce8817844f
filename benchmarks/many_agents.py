"""From a fault until 1,000 agents of one job all hold the next attempt.

The rendezvous and the lifecycle are the real ones, over TLS on loopback. The agents are simulated, in a second process,
and kill their workers in no time. The status is serialized at each change, but there is no API server to store it.
"""

import asyncio
import dataclasses
import json
import multiprocessing
import resource
import socket
import ssl
import statistics
import subprocess
import tempfile
import time
from datetime import datetime, timezone
from pathlib import Path

from ddpjob.wire import protocol
from ddpjob.wire.protocol import AgentState, Answer, Call, Directive, Failure
from ddpjob_operator.lifecycle.decide import decide
from ddpjob_operator.lifecycle.situation import Job, Node
from ddpjob_operator.rendezvous import server
from ddpjob_operator.rendezvous.hub import Caller, Hub
from ddpjob_operator.spec.manifest import parse_spec
from ddpjob_operator.spec.status import JobStatus

AGENTS, FAULTS = 1000, 5
JOB = Job("many", "uid", 1, parse_spec({"script": "a.py", "nodes": AGENTS}))


class Agent:
    def __init__(self, name: str, index: int, port: int, tls: ssl.SSLContext) -> None:
        self.state = AgentState(f"10.0.{index // 250}.{index % 250}", 1000, ready=True)
        self.name, self.port, self.tls = name, port, tls
        self.directive, self.sequence, self.joined_at = Directive("wait"), 0, 0.0
        self.task = asyncio.create_task(self.poll())

    def crash(self) -> None:
        failure = Failure("WorkerCrashed", "", "", time.time(), rank=0, exit_code=1)
        progress = protocol.Progress(self.state.attempt, 0, 0)  # a new step each time, so that nothing backs off
        self.state = dataclasses.replace(self.state, outcome="failed", failure=failure, progress=progress)
        self.task.cancel()  # news cuts the held call short
        self.task = asyncio.create_task(self.poll())

    async def poll(self) -> None:
        reader, writer = await asyncio.open_connection(
            "127.0.0.1", self.port, ssl=self.tls, server_hostname="localhost"
        )
        try:
            while True:
                self.sequence += 1
                body = protocol.encode(Call(JOB.uid, self.sequence, self.state, self.directive.gist))
                head = f"POST {protocol.SYNC_PATH} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {self.name}"
                writer.write(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
                length = int((await reader.readuntil(b"\r\n\r\n")).partition(b"Content-Length:")[2].split()[0])
                self.follow(protocol.decode(Answer, await reader.readexactly(length)).directive or self.directive)
        finally:
            writer.close()

    def follow(self, directive: Directive) -> None:
        self.directive = directive
        if directive.action == "run" and directive.attempt > self.state.attempt:
            self.state = AgentState(self.state.address, 1000, ready=True, attempt=directive.attempt, busy=True)
            self.joined_at = time.monotonic()
        elif directive.action == "kill":
            self.state = dataclasses.replace(self.state, busy=False, outcome=self.state.outcome or "stopped")


async def play_agents(names: list[str], port: int, certificate: Path) -> None:
    tls = ssl.create_default_context(cafile=certificate)
    agents = [Agent(name, index, port, tls) for index, name in enumerate(names)]
    times, crashed_at = [], 0.0
    for attempt in range(1, FAULTS + 2):
        while any(agent.state.attempt < attempt for agent in agents):
            await asyncio.sleep(0.1)
        times.append(max(agent.joined_at for agent in agents) - crashed_at)
        await asyncio.sleep(3)
        crashed_at = time.monotonic()
        agents[AGENTS // 2].crash()
    median, low, high = (f(times[1:]) for f in (statistics.median, min, max))
    print(f"{AGENTS} agents hold the new attempt {median:.2f} s after a fault ({low:.2f} to {high:.2f}, n={FAULTS})")


def run_agents(*arguments: object) -> None:
    asyncio.run(play_agents(*arguments))


async def operate(folder: Path) -> None:
    news = asyncio.Event()
    hub, tls = Hub(lambda _: news.set()), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(folder / "tls.crt", folder / "tls.key")
    status = decide(JOB, JobStatus(), {}, datetime.now(timezone.utc)).status
    names = [record.name for record in status.pods]

    async def authenticate(token: str, _address: str) -> Caller:
        return Caller(JOB.uid, token)

    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    async with server.serve(hub, authenticate, listener, tls):
        agents = multiprocessing.get_context("spawn").Process(target=run_agents, args=(names, port, folder / "tls.crt"))
        agents.start()
        deadline = time.monotonic() + 120
        while agents.is_alive() and time.monotonic() < deadline:
            news.clear()
            nodes = {name: hub.with_agent(JOB.uid, Node(name)) for name in names}
            decision = decide(JOB, status, nodes, datetime.now(timezone.utc))
            if decision.status != status:
                status = JobStatus.model_validate(json.loads(json.dumps(decision.status.as_json())))
            hub.announce(JOB.uid, decision.directives, set(nodes))
            timer = asyncio.get_running_loop().call_later(1, news.set)
            await news.wait()
            timer.cancel()
        agents.kill()


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (4 * AGENTS, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    with tempfile.TemporaryDirectory() as temporary:
        request = "req -x509 -newkey rsa:2048 -nodes -keyout tls.key -out tls.crt -subj /CN=localhost -addext subjectAltName=DNS:localhost"
        subprocess.run(["openssl", *request.split()], cwd=temporary, check=True, capture_output=True)
        asyncio.run(operate(Path(temporary)))
