"""What an agent keeps of its workers' output, and what a client reads back."""

import os
import types

import pytest

from ddpjob.agent import kept_output
from ddpjob.agent.kept_output import ATTEMPTS, BACKLOG_BYTES, PART_BYTES, PARTS, KeptOutput, Stream
from ddpjob.wire.log_files import folder_of_job
from ddpjob_operator.client.kept_logs import KeptLogs
from ddpjob_operator.client.log_lines import LogQuery
from ddpjob_operator.client.outputs import output_at
from support.waiting import wait_for

JOB = types.SimpleNamespace(name="train", uid="0123456789")


def agent_in(folder, uid=JOB.uid, uri=None):
    return KeptOutput(types.SimpleNamespace(job=JOB.name, job_uid=uid, output_dir=folder, output_uri=uri))


def read(folder, tail=None):
    kept = KeptLogs(output_at(folder), folder_of_job(JOB.name, JOB.uid), LogQuery(tail))
    return [line for _, line in kept.lines(kept.files)]


def first_part(folder):
    (folder / "logs/train-01234567/attempt-1").mkdir(parents=True)
    return folder / "logs/train-01234567/attempt-1/rank-0.0.log"


def test_lines_come_back_whole_and_in_order_with_their_rank_attempt_and_pod(tmp_path, monkeypatch):
    monkeypatch.setenv("DDPJOB_AGENT_POD", "train-4-abcde7")
    agent, other_job = agent_in(tmp_path), agent_in(tmp_path, uid="another-job")
    out, error = Stream(9, "rank 3"), Stream(9, "rank 3")
    for stream, data in [
        *((out, b"hal"), (error, b" 1%\r 2%\r"), (out, b"f\r\n\n\xff\n"), (error, b" 3%"), (error, None)),
        *((Stream(10, "rank 0"), b"later\n"), (Stream(10, "agent 0"), b"ddpjob: ours\n")),
    ]:
        agent.add(stream, data)
        assert agent.wait(30)
    other_job.add(Stream(9, "rank 3"), b"not of this job\n")
    assert other_job.wait(30)
    assert [(line.attempt, str(line)) for line in read(tmp_path)] == [
        *((9, "[rank 3] half"), (9, "[rank 3] "), (9, "[rank 3] \ufffd"), (9, "[rank 3]  3%")),
        *((10, "[rank 0] later"), (10, "[pod 4] ddpjob: ours")),
    ]
    assert {line.pod for line in read(tmp_path)} == {"train-4-abcde7"}
    assert [line.attempt for line in read(tmp_path, tail=2)] == [10, 10]


def test_an_empty_output_folder_stays_empty_until_the_script_has_written_there(tmp_path, monkeypatch):
    looks, look = [], KeptOutput._is_output_empty
    monkeypatch.setattr(KeptOutput, "_is_output_empty", lambda agent: looks.append(1) or look(agent))
    agent_in(tmp_path).add(Stream(1, "rank 0"), b"starting\n")
    wait_for(lambda: len(looks) > 3 or any(tmp_path.iterdir()), "the agent's looks")
    assert not any(tmp_path.iterdir())
    (tmp_path / "config.json").touch()
    assert [line.text for line in wait_for(lambda: read(tmp_path), "the line")] == ["starting"]


def test_a_flood_keeps_its_newest_lines_within_the_limit(tmp_path):
    agent, stream, count = agent_in(tmp_path), Stream(1, "rank 0"), 12_000
    for number in range(count):
        agent.add(stream, f"{number:<1000}\n".encode())
    assert agent.wait(60)
    assert (
        (PARTS - 1.1) * PART_BYTES < sum(file.stat().st_size for file in tmp_path.rglob("*.log")) <= PARTS * PART_BYTES
    )
    numbers = [int(line.text) for line in read(tmp_path)]
    assert numbers == list(range(count - len(numbers), count))


def test_only_the_last_attempts_stay(tmp_path):
    agent = agent_in(tmp_path)
    for attempt in range(1, ATTEMPTS + 6):
        agent.add(Stream(attempt, "rank 0"), b"line\n")
    assert agent.wait(30)
    agent.begin_attempt(ATTEMPTS + 5, is_first_node=True)
    wait_for(lambda: len(list(tmp_path.glob("logs/*/*"))) == ATTEMPTS, "the oldest attempts to go")
    assert [line.attempt for line in read(tmp_path)] == list(range(6, ATTEMPTS + 6))


@pytest.mark.parametrize("fault", ["blocks", "is full"])
def test_a_volume_that_misbehaves_holds_up_nobody_and_leaves_a_note_of_the_gap(tmp_path, monkeypatch, fault):
    monkeypatch.setattr(kept_output, "PARTS", 100)
    agent, stream, path = agent_in(tmp_path), Stream(1, "rank 0"), first_part(tmp_path)
    if fault == "blocks":  # opening it waits for a reader
        os.mkfifo(path)
    else:
        path.symlink_to("/dev/full")
    agent.add(stream, b"first\n")
    assert agent.wait(1 if fault == "blocks" else 30) == (fault == "is full")
    for _ in range(3 * BACKLOG_BYTES // 2**16):
        agent.add(stream, b"x" * (2**16 - 1) + b"\n")
    assert agent.wait(0 if fault == "blocks" else 30) == (fault == "is full")
    path.rename(moved := tmp_path / "moved")
    if fault == "blocks":
        assert moved.read_bytes().endswith(b" first\n")
    agent.add(stream, b"last\n")
    assert agent.wait(60)
    texts = [line.text for line in read(tmp_path)]
    assert "bytes of output are missing here" in texts[0]
    assert texts[-1] == "last" and sum(map(len, texts)) < BACKLOG_BYTES + 2**17
