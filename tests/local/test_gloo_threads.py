import os
from pathlib import Path

import pytest
from torch import nn

import ddpjob
from support.local import write_script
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


def test_a_script_that_ends_right_after_a_collective_is_not_aborted_by_a_late_thread(start, tmp_path):
    script = """
        import threading, time, torch, torch.distributed as dist

        class SlowToEnd:  # so the late thread asks for the GIL while the interpreter ends
            def __del__(self, sleep=time.sleep):
                sleep(1)

        def be_late(_):  # on gloo's thread
            is_reduced.set()
            square @ square

        dist.init_process_group("gloo")
        slow, is_reduced, square = SlowToEnd(), threading.Event(), torch.ones(2400, 2400)
        time.sleep(0.5 * dist.get_rank())
        dist.all_reduce(torch.ones(1), async_op=True).get_future().then(be_late)
        is_reduced.wait()
    """
    run = start(script=write_script(tmp_path, script), workersPerNode=2, failurePolicy={"maxRestarts": 0})
    assert run.succeeds()["attempt"] == 1
