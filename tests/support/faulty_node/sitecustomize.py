"""Makes one node's checks go wrong, as $TEST_NODE_FAULT says: `wrong`, `slow`, `crash` or `sum`.

On a cluster that node is the machine $TEST_FAULTY_NODE. Locally it is the first agent to be checked, which leaves its
process id in a link at that path.
"""

import contextlib
import os
import sys
import time


def _is_faulty():
    chosen = os.environ["TEST_FAULTY_NODE"]
    if not chosen.startswith("/"):
        return os.environ["DDPJOB_MACHINE"] == chosen
    with contextlib.suppress(FileExistsError):
        os.symlink(str(os.getppid()), chosen)  # noqa: PTH211
    return os.readlink(chosen) == str(os.getppid())  # noqa: PTH115


def _spoil(fault):
    import torch
    import torch.distributed as dist

    multiply, all_reduce = torch.mm, dist.all_reduce

    def wrong(left, right):
        product = multiply(left, right)
        product[3, 5] += 1
        return product

    def slow(left, right):
        time.sleep(0.02)
        return multiply(left, right)

    def wrong_sum(tensor, *arguments):
        all_reduce(tensor, *arguments)
        tensor[7:8] += 1

    if fault == "sum":
        dist.all_reduce = wrong_sum
    else:
        torch.mm = {"wrong": wrong, "slow": slow, "crash": lambda *_: os._exit(9)}[fault]


if "ddpjob.node_check" in " ".join(sys.orig_argv) and _is_faulty():
    _spoil(os.environ["TEST_NODE_FAULT"])
