"""The parts of an agent that meet a call which does not return."""

import http.server
import os
import subprocess
import threading
import time

import pytest

from ddpjob.agent import client
from ddpjob.agent.watch import hang
from ddpjob.session.keeper import OwnKeeper
from ddpjob.snapshots.slots import HEADER_BYTES, Label, Slot, State
from ddpjob.storage import pulse
from ddpjob.storage.stamps import Stamp
from ddpjob.storage.store import Store
from ddpjob.storage.volume import Volume
from ddpjob.wire.counters import Counters
from ddpjob.wire.protocol import AgentConfig, AgentState
from support.waiting import wait_for


def test_a_hang_is_diagnosed_though_its_stacks_cannot_be_written(tmp_path):
    os.mkfifo(tmp_path / "rank-0.txt")
    found = []
    with subprocess.Popen(["sleep", "100"]) as process, (tmp_path / "stack").open("w+") as stack:
        worker = hang.JoinedWorker(0, process.pid, None, Counters(), stack.fileno())
        arguments = ({0: process.pid}, {0: worker}, 5, tmp_path, tmp_path)
        threading.Thread(target=lambda: found.append(hang.diagnose(*arguments)), daemon=True).start()
        assert wait_for(lambda: found, "the diagnosis", 15)[0].reason == "Hung"
    assert "did not answer" in (tmp_path / "rank-0.txt").read_text()


def test_heartbeats_stop_while_the_main_loop_is_stuck(monkeypatch):
    calls = []

    class Operator(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            calls.append(time.monotonic())
            time.sleep(0.02)
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n{}")

    monkeypatch.setattr(client, "_VOUCH_SECONDS", 0.2, raising=False)
    with http.server.HTTPServer(("127.0.0.1", 0), Operator) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url, state = f"http://127.0.0.1:{server.server_port}", AgentState("127.0.0.1", 1)
        config = AgentConfig("job", "uid", url, "script", "a.py", 1, 0, True, "out", None, 0, 0, 1, 1)
        agent = client.RendezvousClient(config, lambda: "token", state, lambda: None)
        for _ in range(2):
            calls.clear()
            wait_for(lambda: agent.publish(state, progress_is_news=False) or calls, "a heartbeat", 10)
            wait_for(lambda: time.monotonic() > calls[-1] + 0.5, "silence", 10)
        server.shutdown()


@pytest.mark.parametrize("moves", [True, False])
def test_a_commit_is_progress_only_while_it_moves(tmp_path, monkeypatch, capsys, moves):
    released = threading.Event()

    def chunks():
        for _ in range(30):  # in all, longer than the silence
            released.wait(0.05 if moves else None)
            yield b"x"

    monkeypatch.setattr(pulse, "SILENCE_SECONDS", 1.0)
    monkeypatch.setattr(Slot, "contents", lambda _: {"state.pt": chunks()})
    keeper = OwnKeeper(Volume(Store(tmp_path), pytest.fail))
    keeper.slots[0].publish(Label(Stamp(1, 1, 1.0), {"state.pt": (HEADER_BYTES, 0)}), State.WHOLE, commit_step=True)
    keeper.start_commit()
    if moves:
        monkeypatch.setattr(os, "fsync", lambda _: None)  # a busy disk would be a silence of its own
        assert keeper.wait_for_commits(gives_up=True)
        return
    threading.Thread(target=keeper.wait_for_commits, daemon=True).start()
    wait_for(lambda: keeper.counters.idle_seconds > 0.2, "the end of progress", 10)
    assert not keeper.wait_for_commits(gives_up=True)
    assert capsys.readouterr().err.count("the volume does not answer") == 1
    released.set()
    wait_for(lambda: not keeper.committing and keeper.volume.last, "the commit")
