"""What a mark notices, and when the ranks' marks make a complete set."""

import pytest
import torch

from ddpjob.linux.memory import memory_file
from ddpjob.snapshots.marks import MAX_PART_BYTES, Heading, MarkFile, is_complete
from ddpjob.state.cursor import Cursor
from ddpjob.state.keys import FIRST_MODEL
from ddpjob.state.mark import Mark
from ddpjob.state.replica_digests import digest_of

NAME = b"n" * 16


@torch.no_grad()
def marked():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Conv2d(64, 64, 3), torch.nn.BatchNorm2d(64))
    model.to(memory_format=torch.channels_last)
    return model, Mark(Cursor(0, 1), {FIRST_MODEL: model}, {}, ())


@torch.no_grad()
def test_a_mark_keeps_what_a_forward_pass_changes():
    model, mark = marked()
    before = {name: each.clone() for name, each in model.state_dict().items()}
    model(torch.randn(2, 64, 5, 5))
    model[0].bias.add_(1)
    state = mark.states()[0][FIRST_MODEL]
    assert mark.holds([(model[0].weight, model[0].weight.contiguous())])
    assert all(torch.equal(state[name], before[name]) for name in before)


@pytest.mark.parametrize(
    "edit",
    [
        lambda weight: weight[3, 2, 1, 0].add_(1),
        lambda weight: weight.data.clamp_(-0.01, 0.01),
        lambda weight: weight.data[17].zero_(),
        lambda weight: setattr(weight, "data", weight.data * 2),
    ],
)
@torch.no_grad()
def test_a_mark_notices_an_edit_of_a_large_tensor(edit):
    model, mark = marked()
    edit(model[0].weight)
    assert not mark.holds()


@torch.no_grad()
def test_a_mark_notices_a_copy_from_while_the_weights_were_swapped():
    model, mark = marked()
    assert not mark.holds([(model[0].weight, torch.randn(64, 64, 3, 3))])


@torch.no_grad()
def test_ranks_may_differ_in_their_buffers_and_in_nothing_else():
    model, first = marked()
    model[1].running_mean.add_(1)
    assert Mark(Cursor(0, 1), {FIRST_MODEL: model}, {}, ()).digest == first.digest
    model[1].bias[5] += 1
    assert Mark(Cursor(0, 1), {FIRST_MODEL: model}, {}, ()).digest != first.digest


def test_a_set_needs_every_ranks_mark_from_one_session_and_step_with_one_digest():
    file = memory_file("marks")
    ranks = [MarkFile(file), MarkFile(file)]
    for step, digests in {1: (7, 7), 2: (8, 9), 3: (5, 5), 4: (6,)}.items():
        for rank, digest in enumerate(digests):
            ranks[rank].write(rank, Heading(NAME, step, rank, 2, digest), bytes([step, rank]) * (9 - step))
        assert is_complete(ranks[0].headings(), NAME, step) == (step in (1, 3))
    assert is_complete(ranks[0].headings(), NAME, 3)
    assert not is_complete(ranks[0].headings(), b"o" * 16, 3)
    assert ranks[0].parts(NAME, 3) == {0: b"\3\0" * 6, 1: b"\3\1" * 6}
    ranks[1].write(1, Heading(NAME, 4, 1, 2, 6), bytes(MAX_PART_BYTES + 1))
    assert not is_complete(ranks[0].headings(), NAME, 4)


@pytest.mark.parametrize("index", [0, 131_071, 131_072, 1_048_576, 1_300_000, 1_300_002])
def test_a_digest_sees_one_bit_anywhere_in_a_large_tensor(index):
    values = torch.arange(1_300_003, dtype=torch.int32)
    before = digest_of([values])
    values[index] ^= 1
    assert digest_of([values]) != before
