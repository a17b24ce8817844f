"""The verdicts of `ddpjob doctor --full`."""

import pytest
import torch

from ddpjob.drill import checksum_of
from ddpjob_operator.client.command.drilling import Step, Training, compare

WELL = [Step(1, 49, 10.0), Step(2, 45, 10.5), Step(2, 99, 20.0), Step(3, 100, 24.0)]


def test_one_flipped_bit_changes_the_checksum():
    model = torch.nn.Linear(8, 8)
    before = checksum_of(model)
    model.weight.detach().view(torch.int32)[3, 5] ^= 1
    assert checksum_of(model) != before


def test_each_fault_has_its_pause_and_its_repeated_steps():
    assert list(map(str, compare(Training([], "ab"), Training(WELL, "ab")))) == [
        "ok      worker killed  0.50 s to the next step, and 5 step(s) repeated",
        "ok      pod deleted    4.00 s to the next step, and 0 step(s) repeated",
        "ok      same bits      ab with the faults, and ab without",
    ]


@pytest.mark.parametrize(
    ("steps", "checksums", "failed"),
    [
        (WELL, ("ab", "cd"), "same bits"),
        (WELL, (None, None), "same bits"),
        (WELL[:3], ("ab", "ab"), "pod deleted"),
        ([*WELL[:3], Step(3, 1, 24.0)], ("ab", "ab"), "pod deleted"),
    ],
    ids=["other bits", "no result", "no second fault", "started over"],
)
def test_a_drill_that_proves_nothing_fails(steps, checksums, failed):
    verdicts = compare(Training([], checksums[0]), Training(steps, checksums[1]))
    assert [verdict.name for verdict in verdicts if not verdict.has_passed] == [failed]
