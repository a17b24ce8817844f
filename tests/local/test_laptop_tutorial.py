import contextlib
import re

import pytest

from support.tutorials import Reader, first_line_missing


@pytest.mark.timeout(600)
def test_the_commands_print_what_the_page_shows_and_all_four_runs_end_in_one_checksum(tmp_path):
    with contextlib.closing(Reader(tmp_path)) as reader:
        printed = reader.follow("laptop.md")
    checksums = re.findall(r"checksum (\w+)", printed)
    assert (len(checksums), len(set(checksums))) == (4, 1)
    after_the_kill, after_ctrl_c = map(int, re.findall(r"resuming at step (\d+)", printed))
    assert after_the_kill > 0
    assert f"Stopped at step {after_ctrl_c}," in printed


@pytest.mark.parametrize(
    ("printed", "missing"),
    [
        ("job  Running 1m20s\nnoise\nsum 0123abcd4567 of anything", None),
        ("job Failed 3s\nsum ffffffff of it", "job Running 3s"),
        ("sum ffffffff of it\njob Running 3s", "sum 9f2c41d7 of ..."),
    ],
)
def test_shown_output_may_differ_in_its_numbers_but_not_in_its_words_or_order(printed, missing):
    assert first_line_missing("job Running 3s\n...\nsum 9f2c41d7 of ...\n", printed) == missing
