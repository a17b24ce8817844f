"""Which stack stands out, and what a trace says."""

import pytest

from ddpjob_operator.client.inside import traces
from ddpjob_operator.client.inside.stacks import StackGroup, in_order
from ddpjob_operator.lifecycle.ranks import in_words

RUNS, WAITS, FROZEN = "running", "waiting for a peer", "stopped by a signal"


@pytest.mark.parametrize(
    ("groups", "odd"),
    [
        ([([0], WAITS), ([1], RUNS)], [1]),
        ([([0], WAITS), ([1], WAITS), ([2, 3], RUNS)], [2, 3]),
        ([([0], RUNS), ([1], WAITS), ([2, 3], FROZEN)], [2, 3]),
        ([([0, 1, 3], WAITS), ([2], WAITS)], [2]),
        ([([0], RUNS), ([1], RUNS)], None),
        ([([0, 1], WAITS)], None),
        ([([0, 1], FROZEN)], None),
    ],
)
def test_the_rank_that_holds_the_others_up_stands_out(groups, odd):
    first, *rest = in_order([StackGroup(ranks, state, []) for ranks, state in groups])
    assert (first.ranks if first.stands_out else None) == odd and not any(each.stands_out for each in rest)


def test_ranks_are_written_as_ranges():
    assert (in_words([3]), in_words({7, 0, 1, 2, 4, 5})) == ("rank 3", "ranks 0-2, 4, 5, 7")


def span(category, name, start, end, thread=1):
    return {"ph": "X", "cat": category, "name": name, "ts": start * 1e6, "dur": (end - start) * 1e6, "tid": thread}


HOST = [
    span("user_annotation", "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__", 0, 2),
    span("cpu_op", "backward", 2, 10),
    span("cpu_op", "aten::linear", 3, 7),
    span("cpu_op", "aten::mm", 4, 7),
    span("user_annotation", "gloo:all_reduce", 6, 9, thread=2),
    {"ph": "M", "name": "process_name"},
]


def test_only_a_collective_with_no_work_beside_it_is_a_wait_for_peers():
    reading = traces.read(HOST)
    assert (reading.loader_seconds, reading.peers_seconds) == (2, 2)
    assert reading.operations == {"backward": (1, 4), "aten::linear": (1, 1), "aten::mm": (1, 3)}


def test_with_a_gpu_its_kernels_count():
    reading = traces.read([*HOST, span("kernel", "gemm", 4, 8, 7), span("kernel", "ncclDevKernel_AllReduce", 7, 12, 8)])
    assert (reading.peers_seconds, reading.operations["gemm"], "aten::mm" in reading.operations) == (4, (1, 4), False)
