import os
from pathlib import Path

import pytest
from torch import nn

import ddpjob
from support.workers import on_workers


@pytest.mark.parametrize(("width", "expected"), [(2, {"pt_gloo_runloop"}), (1024, set())])
def test_only_a_small_models_collectives_become_batch_threads(tmp_path, width, expected):
    def train():
        ddpjob.init(output_dir=tmp_path).prepare(nn.Linear(width, width))
        threads = Path("/proc/self/task").iterdir()
        batch = (each for each in threads if os.sched_getscheduler(int(each.name)) == os.SCHED_BATCH)
        return {(each / "comm").read_text().strip() for each in batch}

    assert on_workers(2, train) == [expected, expected]


def test_a_sandbox_that_forbids_it_does_not_stop_the_job(tmp_path):
    def train():
        refusals = []

        def forbid(*arguments):
            refusals.append(arguments)
            raise PermissionError

        os.sched_setscheduler = forbid  # in this worker alone
        ddpjob.init(output_dir=tmp_path).prepare(nn.Linear(2, 1))
        return bool(refusals)

    assert on_workers(2, train) == [True, True]
