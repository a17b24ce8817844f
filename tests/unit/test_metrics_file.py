import json
import math
import os
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ddpjob.trackers.metrics_file import MetricsFile, line_for
from ddpjob.trackers.recorder import Recorder
from ddpjob.wire.messages import Recording
from support.waiting import wait_for


def rows(folder):
    def refuse(constant):
        raise ValueError(f"{constant} is not JSON")

    return [json.loads(line, parse_constant=refuse) for line in (folder / "metrics.jsonl").read_text().splitlines()]


EVENTS = st.lists(st.tuples(st.sampled_from(["report", "again", "roll back", "take over"]), st.integers(0, 4)))


@given(EVENTS)
def test_through_any_rollbacks_each_step_has_one_line_with_its_last_values(tmp_path_factory, events):
    folder = tmp_path_factory.mktemp("file")
    file, expected, step = MetricsFile(folder, 0), {}, 0
    for number, (event, amount) in enumerate(events):
        if event in ("report", "again"):
            step += amount + 1 if event == "report" else 0
            values = {"x" * (1 + 30 * amount): number / 7}
            file.append([line_for(step, values)])
            expected[step] = expected.get(step, {"step": step}) | values
            continue
        step = max(0, step - 3 * amount)
        expected = {known: row for known, row in expected.items() if known <= step}
        if event == "roll back":
            file.roll_back(step)
        else:
            with (folder / "metrics.jsonl").open("ab") as cut_off:
                cut_off.write(b"" if amount % 2 else b'{"step": 1, "lo')
            lost, file = file, MetricsFile(folder, step)
            if amount % 2:
                lost.append([line_for(10**6, {"from a lost node": 1})])
            assert (lost.is_in(folder), file.is_in(folder)) == (False, True)
            lost.close()
    assert rows(folder) == list(expected.values())
    file.close()


def test_any_name_and_any_number_is_valid_json(tmp_path):
    values = {'a"\\b é': math.nan, "up": math.inf, "down": -math.inf, "step": 0.5}
    MetricsFile(tmp_path, 0).append([line_for(3, values)])
    assert rows(tmp_path) == [{"step": 3, 'a"\\b é': "nan", "up": "inf", "down": "-inf", "reported_step": 0.5}]


def test_a_file_of_that_name_that_the_script_writes_itself_is_left_alone(tmp_path):
    file, own = MetricsFile(tmp_path, 0), b'{"step": 9, "mine": 1}\n'
    with (tmp_path / "metrics.jsonl").open("ab") as scripts:
        scripts.write(own)
    for write in (
        lambda: file.append([line_for(1, {"a": 1})]),
        lambda: file.roll_back(0),
        lambda: MetricsFile(tmp_path, 0),
    ):
        with pytest.raises(OSError, match="the script writes a file of that name itself"):
            write()
    assert (tmp_path / "metrics.jsonl").read_bytes() == own


def recording(folder, step=0, carried=b""):
    return Recording(str(folder), step, carried.decode(), [], "python", {})


def test_a_snapshots_lines_fill_only_what_the_file_lacks(tmp_path):
    (tmp_path / "metrics.jsonl").write_bytes(line_for(1, {"by": 0}) + line_for(2, {"by": 0}))
    recorder = Recorder(pytest.fail)
    pipe = recorder.begin(recording(tmp_path, 3, b"".join(line_for(step, {"by": 8}) for step in (2, 3))))
    os.write(pipe, line_for(4, {"by": 0}))
    recorder.end(wait_seconds=60)
    assert [tuple(row.values()) for row in rows(tmp_path)] == [(1, 0), (2, 0), (3, 8), (4, 0)]


def test_lines_wait_through_a_restart_while_the_volume_refuses_them_with_one_warning(tmp_path):
    warnings, folder = [], tmp_path / "later"
    recorder = Recorder(warnings.append)
    os.write(recorder.begin(recording(folder)), line_for(1, {"a": 1}))
    wait_for(lambda: warnings, "a try")
    os.write(recorder.begin(recording(folder, step=1)), line_for(2, {"a": 2}))
    recorder.flush(then=(tried := threading.Event()).set)
    assert tried.wait(60)
    folder.mkdir()
    recorder.end(wait_seconds=60)
    assert (rows(folder), len(warnings)) == ([{"step": 1, "a": 1}, {"step": 2, "a": 2}], 1)
