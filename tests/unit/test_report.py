"""`write_report`, judged by the page that it writes."""

import errno
import io
import json
import math
import tracemalloc
from html.parser import HTMLParser
from pathlib import Path
from xml.etree.ElementTree import TreeBuilder

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ddpjob_operator.errors import Error
from ddpjob_operator.report import write_report
from ddpjob_operator.report.axes import log_axis, value_axis
from ddpjob_operator.report.curves import MAX_BUCKETS, History, read_history
from ddpjob_operator.report.wording import duration

NO_STATUS = "no status.json, so no timeline and no goodput"
NO_METRICS = "no metrics.jsonl, so no curves"


def at(seconds):
    return f"2026-03-01T09:{seconds // 60:02}:{seconds % 60:02}Z"


def attempt(number, start, end=None, **fields):
    return {"attempt": number, "nodes": 2, "startTime": at(start), "endTime": end and at(end), **fields}


STATUS = {
    "phase": "Succeeded",
    "attempt": 3,
    "attempts": [
        attempt(1, 0, 50, firstStep=0, lastStep=40, reason="WorkerCrashed", summary="rank 1 was killed"),
        attempt(2, 60, 100, firstStep=38, lastStep=70, reason="Resizing"),
        attempt(3, 110, 200, firstStep=70, lastStep=100, reason="Succeeded"),
    ],
    "goodput": {"usefulSeconds": 150, "startupSeconds": 20, "dataSeconds": 6, "recoverySeconds": 24},
}


class Page(HTMLParser):
    """Writes a report, and parses it into a tree."""

    def __init__(self, folder, status=None, lines=None):
        super().__init__()
        if status is not None:
            (folder / "status.json").write_text(json.dumps(status))
        if lines is not None:
            (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
        self.path, self.notes = write_report(folder)
        self._tree = TreeBuilder()
        self.feed(self.path.read_text(encoding="utf-8"))
        self.root = self._tree.close()

    def handle_starttag(self, tag, attributes):
        self._tree.start(tag, dict(attributes))
        if tag == "meta":
            self._tree.end(tag)

    def handle_endtag(self, tag):
        self._tree.end(tag)

    def handle_data(self, data):
        self._tree.data(data)

    def texts(self, path):
        return [text_of(each) for each in self.root.iterfind(f".//{path}")]

    def attributes(self, path, *names):
        return [tuple(each.get(name) for name in names) for each in self.root.iterfind(f".//{path}")]

    def rows(self, section):
        return [[text_of(cell) for cell in row] for row in self.root.iterfind(f".//*[@id='{section}']//tr")][1:]

    def points(self, tag):
        """Of the first such shape, in percent from the plot's top left corner."""
        return [tuple(map(float, each.split(","))) for each in self.root.find(f".//{tag}").get("points").split()]


def text_of(element):
    return " ".join("".join(element.itertext()).split())


def losses(values):
    return [{"step": step, "loss": value} for step, value in enumerate(values)]


@pytest.mark.parametrize("status", [STATUS, {"kind": "DDPJob", "metadata": {"name": "demo"}, "status": STATUS}])
def test_the_page_shows_attempts_faults_and_goodput(tmp_path, status):
    page = Page(tmp_path, status, losses(range(101)))
    assert (page.path, page.notes) == (tmp_path / "report.html", [])
    assert page.texts("h1") == [f"{'demo' if 'kind' in status else tmp_path.name} Succeeded"]
    assert "The values are rank 0's" in page.texts("*[@id='curves']")[0]
    assert page.rows("attempts") == [
        ["1", "0 s", "50 s", "2", "0 to 40", "WorkerCrashed: rank 1 was killed"],
        ["2", "1 min", "40 s", "2", "38 to 70", "Resizing"],
        ["3", "1 min 50 s", "1 min 30 s", "2", "70 to 100", "Succeeded"],
    ]
    bars = page.attributes("line[@class='bar']", "x1", "x2")
    assert bars == [("0.0%", "25.0%"), ("30.0%", "50.0%"), ("55.0%", "100.0%")]
    assert page.attributes("g[@class='fault-mark']/line[1]", "x1") == [("40.0%",)]
    assert [row[:3] for row in page.rows("goodput")] == [
        ["useful", "2 min 30 s", "75.0%"],
        ["startup", "20 s", "10.0%"],
        ["data", "6 s", "3.0%"],
        ["snapshot", "0 s", "0.0%"],
        ["recovery", "24 s", "12.0%"],
        ["repeated", "0 s", "0.0%"],
    ]


def test_an_open_attempt_lasts_until_the_last_report(tmp_path):
    current = {"members": [], "masterPort": 1, "startTime": at(0), "goodputBefore": {"wallSeconds": 170}}
    status = {
        "phase": "Running",
        "attempts": [attempt(21, 0, firstStep=5)],
        "restartsByReason": {"Preempted": 20},
        "currentAttempt": current,
        "goodput": {"wallSeconds": 200},
    }
    page = Page(tmp_path, status)
    assert page.notes == [NO_METRICS]
    assert page.rows("attempts") == [["21", "0 s", "at least 30 s", "2", "from 5", "Still open"]]
    assert "All restarts: 20 Preempted." in page.texts("p")


def test_an_older_status_shows_what_it_has(tmp_path):
    status = {
        "phase": "Failed",
        "progress": {"step": 7, "epoch": 0, "metrics": {"loss": "nan", "lr": 0.123456789}},
        "lastFailure": {"reason": "Hung", "summary": "rank 0 hung", "message": "", "attempt": 2, "rank": 0},
    }
    page = Page(tmp_path, status)
    assert page.notes == [
        "status.json lists no attempts, so no timeline",
        "status.json has no goodput, so no split of the time",
        NO_METRICS,
    ]
    assert page.texts("li") == page.notes
    assert page.texts("*[@id='last-values']//dd") == ["nan", "0.12346"]
    assert page.texts("*[@id='last-fault']//p") == ["Hung: rank 0 hung", "attempt 2, rank 0"]


@pytest.mark.parametrize("content", [b"", b'{"phase": "Runn', b"[]", b'{"phase": "Lost"}', b"\xff"])
def test_a_damaged_status_is_an_error_only_without_curves(tmp_path, content):
    (tmp_path / "status.json").write_bytes(content)
    with pytest.raises(Error, match=r"status\.json is not a job's status\. Replace it"):
        write_report(tmp_path)
    page = Page(tmp_path, lines=losses([1]))
    assert page.notes == ["status.json is not a job's status, so no timeline and no goodput"]
    assert page.texts("h3") == ["loss"]


@pytest.mark.parametrize("text", ["</script><img src=x onerror=alert(1)>", "\" onload='x' &amp; {{ 1 }}", "損失 🔥"])
def test_names_and_messages_stay_text_and_nothing_is_loaded(tmp_path, text):
    status = {
        "message": text,
        "attempts": [attempt(1, 0, 5, lastStep=1, reason=text, summary=text)],
        "lastFailure": {"reason": text, "summary": text, "message": f"{text}\n", "pod": text},
    }
    page = Page(tmp_path, {"metadata": {"name": text}, "status": status}, [{"step": 1, text: 1}])
    assert page.texts("h3") == page.texts("pre") == page.texts("h1/bdi") == [text]
    assert page.attributes("figure/div/svg", "aria-label") == [(f"{text} by step",)]
    assert page.rows("attempts")[0][-1] == f"{text}: {text}"
    for element in page.root.iter():
        assert element.tag not in ("script", "img", "link")
        assert not [name for name in element.attrib if name.startswith("on") or name in ("src", "href")]


def test_half_a_surrogate_pair_is_spelled_out(tmp_path):
    assert Page(tmp_path, lines=[{"step": 1, "a\ud800": 1}]).texts("h3") == ["a\\ud800"]


@pytest.mark.parametrize(
    ("values", "points", "labels"),
    [
        ([3], [(50, 50)], ["3"]),
        ([0, 0], [(0, 50), (100, 50)], ["0"]),
        ([0.1, 0.3], [(0, 100), (100, 0)], ["0.1", "0.15", "0.2", "0.25", "0.3"]),
        ([-1e308, 1e308], [(0, 100), (100, 0)], ["-1e308", "-5e307", "0", "5e307", "1e308"]),
        ([0, 5e-324], [(0, 100), (100, 0)], ["0", "1e-324", "2e-324", "3e-324", "4e-324", "5e-324"]),
        ([1, 1 + 2e-16], [(0, 100), (100, 0)], ["+0", "+5e-17", "+1e-16", "+1.5e-16", "+2e-16"]),
        ([10, 0.1, 0.01], [(0, 0), (50, 66.67), (100, 100)], ["0.01", "0.1", "1", "10"]),
    ],
)
def test_any_range_is_drawn_against_its_labels(tmp_path, values, points, labels):
    page = Page(tmp_path, lines=losses(values))
    assert page.notes == [NO_STATUS]
    assert page.points("polyline") == points
    assert len(page.texts("circle")) == len(points)
    assert page.texts("text[@class='value']") == labels


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=2, max_size=2, unique=True))
def test_an_axis_holds_its_values_and_has_a_few_distinct_labels(values):
    low, high = sorted(values)
    for axis in [value_axis(low, high), *([log_axis(low, high)] if 0 < low < high / 50 else [])]:
        assert 0 <= axis.percent(low) < axis.percent(high) <= 100
        assert 2 <= len(set(axis.labels.values())) == len(axis.labels) <= 7


def test_values_that_are_not_finite_are_marked_at_their_steps(tmp_path):
    page = Page(tmp_path, lines=losses([1, "nan", "inf", 2, "-inf"]))
    assert page.points("polyline") == [(0, 100), (75, 0)]
    assert page.attributes("line[@class='not-finite']", "x1") == [("25.0%",), ("50.0%",), ("100.0%",)]
    assert page.texts("figcaption/p") == ["last -∞ · lowest 1 · highest 2", "3 not finite, first at step 1"]
    assert "no finite value" in Page(tmp_path, lines=losses(["nan"])).texts("text")


def test_thinning_keeps_a_spike_and_every_point_of_a_sparse_name(tmp_path):
    lines = losses([1] * 4001)
    lines[1000]["loss"], lines[3000]["loss"] = 2, 0
    lines[2000]["accuracy"] = lines[2001]["accuracy"] = 0.5
    page = Page(tmp_path, lines=lines)
    assert len(page.points("polyline")) <= MAX_BUCKETS
    assert [(round(x), y) for x, y in page.points("polygon") if y != 50] == [(25, 0), (75, 100)]
    # Each is one of 16 values in its bucket.
    assert [y for _, y in page.points("polyline") if y != 50] == pytest.approx([50 - 50 / 16, 50 + 50 / 16], abs=0.01)
    assert page.attributes("circle", "cx") == [("50.0%",), ("50.02%",)]


def test_the_mean_of_huge_values_does_not_overflow():
    lines = b"".join(
        b'{"step": %d, "x": %s}\n' % (step, b"1.7e308" if step % 4 else b"-1.7e308") for step in range(2000)
    )
    buckets = read_history(io.BytesIO(lines)).curves["x"].finite.in_order()
    assert [bucket.mean for bucket in buckets] == pytest.approx([0.85e308] * 500)


@pytest.mark.parametrize(
    ("clock", "said"),
    [
        ({"firstActive": at(0)}, "09:00:00 UTC, ended 2026-03-01 09:04:20 UTC, with 1 min in a queue or suspended"),
        ({}, "09:00:20 UTC, ended 2026-03-01 09:04:20 UTC, with 40 s in a queue or suspended"),
        ({"firstActive": at(60)}, "09:01:00 UTC, ended 2026-03-01 09:04:20 UTC"),
    ],
)
def test_the_start_and_the_end_agree_with_the_active_time(tmp_path, clock, said):
    status = {**STATUS, "startTime": at(20), "completionTime": at(260), "clock": clock}
    assert Page(tmp_path, status).texts("*[@id='lifetime']") == [f"Started 2026-03-01 {said}"]


@given(st.lists(st.tuples(st.integers(0, 3000), st.floats() | st.sampled_from(["nan", None, True, "x"]))), st.data())
def test_a_history_is_the_same_in_whatever_pieces_it_arrives(rows, data):
    rows = sorted(rows, key=lambda row: row[0]) if data.draw(st.booleans()) else rows
    text = "".join(json.dumps({"step": step, "ab"[step % 2]: value}) + "\n" for step, value in rows).encode()
    history, cut = History(), data.draw(st.integers(0, len(text)))
    history.feed(text[:cut])
    history.feed(text[cut:])
    assert history.damaged_lines == sum(value is None or value is True or value == "x" for _, value in rows)
    finite = [(step, value) for step, value in rows if type(value) is float and math.isfinite(value)]
    buckets = [each for curve in history.curves.values() for each in curve.finite.in_order()]
    assert sum(each.count for each in buckets) == len(finite)
    assert all(
        any(each.first_step == step and each.low <= value <= each.high for each in buckets) for step, value in finite
    )


def test_memory_does_not_grow_with_the_file():
    def peak(steps):
        file = io.BytesIO(b"".join(b'{"step": %d, "a": %d, "b": "nan"}\n' % (step, step) for step in range(steps)))
        tracemalloc.start()
        try:
            read_history(file)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(8000) < 1.5 * peak(1000)


def test_damaged_lines_are_counted_and_a_line_being_written_is_not(tmp_path):
    damaged = [b"\0" * 3_000_000, b"\xff", b"[1]", b'{"loss": 9}', b'{"step": 1, "loss": null}']
    lines = [b'{"step": 0, "loss": 1}', *damaged, b"", b'{"step": 2, "loss": 2}', b'{"step": 3, "lo']
    (tmp_path / "metrics.jsonl").write_bytes(b"\n".join(lines))
    page = Page(tmp_path)
    assert page.notes == [NO_STATUS, "damaged lines of metrics.jsonl were skipped: 5"]
    assert page.points("polyline") == [(0, 100), (100, 0)]


def test_too_many_names_and_none_are_noted(tmp_path):
    page = Page(tmp_path, STATUS, [{"step": step, f"name-{step}": 1} for step in range(65)])
    assert page.notes == ["metrics.jsonl has more than 64 names, and only the first 64 are drawn"]
    assert page.texts("h3") == [f"name-{step}" for step in range(64)]
    assert Page(tmp_path, STATUS, []).notes == ["metrics.jsonl has no values, so no curves"]


def test_a_wrong_folder_is_an_error_with_its_fix(tmp_path):
    with pytest.raises(Error, match=r"missing is not a folder\. Name a job's output folder$"):
        write_report(tmp_path / "missing")
    with pytest.raises(Error, match=r"has neither status\.json nor metrics\.jsonl\. Name one job's output folder$"):
        write_report(tmp_path)
    (tmp_path / "metrics.jsonl").mkdir()
    with pytest.raises(Error, match=r"^cannot read .*metrics\.jsonl: Is a directory\. Run this as"):
        write_report(tmp_path)


def test_a_failed_write_leaves_the_earlier_page_and_nothing_else(tmp_path, monkeypatch):
    earlier = Page(tmp_path, STATUS).path.read_bytes()

    def fill_the_disk(path, *_, **__):
        path.write_bytes(b"<!doc")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_text", fill_the_disk)
    with pytest.raises(Error, match=r"^cannot write .*report\.html: No space left on device\. Name another "):
        write_report(tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["report.html", "status.json"]
    assert (tmp_path / "report.html").read_bytes() == earlier


@pytest.mark.parametrize(
    ("seconds", "text"),
    [(0.444, "0.44 s"), (59.6, "1 min"), (3599.7, "1 h"), (7190, "2 h"), (90000, "1 d 1 h"), (math.nan, "nan s")],
)
def test_a_duration_carries_into_the_next_unit(seconds, text):
    assert duration(seconds) == text
