"""A job gives up on an exception that comes back, with real processes."""

import pytest

from support.local import TRAINEE, write_script

WATCHED = """
import torch
optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
for step in range(9):
    assert step != 5, "bad batch"
    optimizer.step()
"""


@pytest.mark.parametrize("uses_library", [True, False])
def test_the_same_exception_at_the_same_step_fails_the_job_the_third_time(start, tmp_path, uses_library):
    if uses_library:
        run = start(script=TRAINEE, args=["--fault", "*,1,forward,5,raise"], workersPerNode=2)
    else:
        run = start(script=write_script(tmp_path, WATCHED))
    status = run.fails()
    assert (status["reason"], status["attempt"], status["restarts"]) == ("CrashLoop", 3, 2)
    assert "bad batch" in status["message"]
    assert "the same exception came 3 times at step 5" in status["message"]
