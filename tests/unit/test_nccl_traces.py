"""The agent's side of the flight recorder. tests/gpu has the real recorder on the other side."""

import os
import pickle
import select
import threading

import pytest

from ddpjob.agent.watch import nccl_traces

DONE, OPEN = {"retired": True, "state": "completed"}, {"retired": False, "state": "scheduled"}


@pytest.fixture
def answer(tmp_path, monkeypatch):
    """Has a rank write these bytes when it is asked."""
    monkeypatch.setattr(nccl_traces, "_ANSWER_SECONDS", 1)

    def listen(rank, data):
        os.mkfifo(path := tmp_path / f"nccl-trace-{rank}.pipe")
        pipe = os.open(path, os.O_RDONLY | os.O_NONBLOCK)

        def write():
            select.select([pipe], [], [], 30)
            (tmp_path / f"nccl-trace-{rank}").write_bytes(data)
            os.close(pipe)

        threading.Thread(target=write, daemon=True).start()

    return listen


def test_a_rank_waits_if_one_of_its_collectives_has_not_ended(tmp_path, answer):
    answer(0, pickle.dumps({"entries": [DONE, OPEN]}))
    answer(1, pickle.dumps({"entries": [DONE]}))
    traces = nccl_traces.collect(tmp_path, [0, 1])
    assert {rank: trace.has_open_collective for rank, trace in traces.items()} == {0: True, 1: False}


def test_a_rank_is_left_out_without_a_recorder_or_a_whole_trace_of_plain_values(tmp_path, answer):
    os.mkfifo(tmp_path / "nccl-trace-1.pipe")  # of a worker that has ended
    (tmp_path / "nccl-trace-1").write_bytes(pickle.dumps({"entries": [OPEN]}))
    answer(2, pickle.dumps({"entries": [OPEN]})[:-5])
    answer(3, pickle.dumps({"entries": [OPEN], "path": tmp_path}))
    assert nccl_traces.collect(tmp_path, range(4)) == {}


def test_a_recorder_that_the_user_has_set_up_is_left_alone(tmp_path, monkeypatch):
    assert nccl_traces.environment(tmp_path)
    monkeypatch.setenv("TORCH_FR_DUMP_TEMP_FILE", "/traces/rank-")
    assert not nccl_traces.environment(tmp_path)
