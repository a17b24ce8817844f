import io
import os

from ddpjob.agent.output import Console
from ddpjob_operator.client.command.folding import Folder
from ddpjob_operator.client.log_lines import LogLine, lines_of
from ddpjob_operator.client.pod_logs import in_utc


def through_an_agent(*writes):
    outlet, inlet = os.pipe()
    console = Console(names_speakers=True, has_several_workers=False)
    for write in writes:
        console.write(inlet, *write)
    os.close(inlet)
    with os.fdopen(outlet, "rb") as pipe:
        return pipe.read()


def read(data):
    return [str(line) for line in lines_of(io.BytesIO(data), "a-pod", 1) if not line.is_partial]


def test_each_line_keeps_its_text_and_gets_its_rank():
    data = through_an_agent(("rank 2", b"a\r\n 1%\r 2%\r"), ("rank 3", b"b\n\xff\n"), ("rank 2", b" 3%\r 4%\nend"))
    assert read(b"ddpjob: ours\n" + data) == [
        "[pod 1] ddpjob: ours",
        *("[rank 2] a", "[rank 2]  2%", "[rank 3] b", "[rank 3] \ufffd", "[rank 2]  4%", "[rank 2] end"),
    ]


def test_the_end_of_a_long_log_still_says_who_speaks():
    tail = through_an_agent(("rank 5", b"line\n" * 1000)).splitlines(keepends=True)[-102:]
    assert read(b"".join(tail))[-1] == "[rank 5] line"


def test_each_line_gets_its_attempt_also_once_the_start_of_the_log_is_gone():
    data = through_an_agent(("rank 0", b"a\n 1%", 1), ("rank 0", b"b\n", 2), *[("rank 0", b"c\n" * 10, 2)] * 150)
    lines = [(line.attempt, str(line)) for line in lines_of(io.BytesIO(data), "a-pod", 1)]
    assert lines == [(1, "[rank 0] a"), (1, "[rank 0]  1%"), (2, "[rank 0] b"), *[(2, "[rank 0] c")] * 1500]
    assert list(lines_of(io.BytesIO(data[200:]), "a-pod", 1))[-1].attempt == 2


def test_lines_that_ranks_print_alike_are_folded_and_a_ranks_own_repeats_are_not():
    folder = Folder(hold_seconds=1)
    folder.ranks = 3
    for rank, text in ((0, "x"), (0, "x"), (1, "x"), (2, "x"), (1, "x"), (2, "only mine")):
        folder.add(LogLine(text, f"rank {rank}", "pod"), now=0)
    assert list(folder.due(0.5)) == [("3 ranks", "x")]
    assert list(folder.due(1)) == [("2 ranks", "x"), ("rank 2", "only mine")]


def test_a_nodes_time_zone_does_not_change_a_lines_time():
    stamps = (b"2026-01-01T02:00:00.5+08:00", b"2025-12-31T18:00:00.500000000Z", b"2025-12-31T13:00:00.50-05:00")
    assert {in_utc(stamp) for stamp in stamps} == {b"2025-12-31T18:00:00.500000000"}
    assert in_utc(b"unable") == b""
