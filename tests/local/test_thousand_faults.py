"""1,000 mixed faults, spread over every way in. Each job must end in the bits of a run that had none."""

import contextlib
import os
import random
import re
import signal
import time

import pytest

from support import frameworks
from support.local import TRAINEE, write_script
from support.protected import HARNESS, PROTECTED, results_in, torchrun, under_torchrun
from support.trainee import SCRIPTS, assert_same_bits

pytestmark = [pytest.mark.soak, pytest.mark.timeout(3600)]

_OF_WORKERS = {"kill": 30, "terminate": 5, "interrupt": 5, "kill all workers": 4}
_SLOW_TO_MEND = ("freeze", "kill warm process", "evict node", "kill node", "kill all nodes")
FIFTY = [kind for kind, count in _OF_WORKERS.items() for _ in range(count)] + ["freeze", *_SLOW_TO_MEND]
# A sharded job has the most to lose with a node, so half of its faults are of the slow kinds.
FIFTY_FOR_SHARDS = ["kill"] * 25 + [*_SLOW_TO_MEND] * 5
PACE = ["--pace", "0.04"]


def inflict(run, kind, rank, ranks):
    find, number, victims = {
        "kill": (run.worker, signal.SIGKILL, [rank]),
        "terminate": (run.worker, signal.SIGTERM, [rank]),
        "interrupt": (run.worker, signal.SIGINT, [rank]),
        "kill all workers": (run.worker, signal.SIGKILL, ranks),
        "freeze": (run.worker, signal.SIGSTOP, [rank]),
        "kill warm process": (run.warm_process, signal.SIGKILL, [rank]),
        "evict node": (run.agent, signal.SIGTERM, [rank]),
        "kill node": (run.agent, signal.SIGKILL, [rank]),
        "kill all nodes": (run.agent, signal.SIGKILL, ranks),
    }[kind]
    first, *others = {find(victim) for victim in victims}
    os.kill(first, number)
    for pid in others:
        with contextlib.suppress(ProcessLookupError):  # the first death may have ended it already
            os.kill(pid, number)


@pytest.fixture
def storm(start, request):
    """Runs a job of two nodes through `kinds`. It must make new steps after each fault, and then succeed."""

    def storm(kinds, protection="Exact", workers=2, **job):
        chance = random.Random(request.node.name)
        policy = {"maxRestarts": 2 * len(kinds), "hangTimeoutSeconds": 4}
        sizes = {"nodes": 2, "workersPerNode": workers // 2}
        run = start(**sizes, checkpoint={"everySteps": 5}, failurePolicy=policy, **job)
        attempt = run.trains(seconds=240).attempt
        for kind in chance.sample(kinds, len(kinds)):
            time.sleep(chance.uniform(0, 0.1))  # so that a fault falls anywhere in a step
            inflict(run, kind, chance.randrange(workers), range(workers))
            attempt = run.trains(after_attempt=attempt, seconds=240).attempt
        run.hurry()
        status = run.ends(0, seconds=900)
        assert (status["phase"], status["protection"]) == ("Succeeded", protection)
        return run

    return storm


def test_300_faults_under_init(storm, undisturbed):
    size = ("--epochs", "200")
    run = storm(FIFTY * 6, script=TRAINEE, args=[*size, *PACE])
    assert_same_bits(run.weights(), undisturbed(*size).weights())
    # Rank 1's lines stand in for two seconds of rank 0's if that node is lost, and else for the step that it rescues.
    after_a_loss = re.findall(r"(?s)replacing test-0-.*?resuming at step (\d+)", run.printed)
    excused = {int(step) - back for step in after_a_loss for back in range(round(2 / float(PACE[1])))}
    excused |= set(map(int, re.findall(r"resuming at step (\d+) from the snapshot of rank 1", run.printed)))
    for line, calm in zip(run.history(), undisturbed(*size).history(), strict=True):
        assert line["step"] == calm["step"]
        assert line == calm or line["step"] in excused


def test_250_faults_under_protect(storm, tmp_path):
    script, size = PROTECTED / "epochs.py", {"EPOCHS": "120"}
    run = storm(FIFTY * 5, script=HARNESS, args=[*PACE, script, "--batch-norm"], env=size)
    assert_same_bits(results_in(run.output), under_torchrun(tmp_path / "plain", script, "--batch-norm", **size))


def test_100_faults_under_fsdp(storm, tmp_path):
    script, size = PROTECTED / "sharded.py", {"EPOCHS": "18"}
    run = storm(FIFTY_FOR_SHARDS * 2, workers=4, script=HARNESS, args=[*PACE, script, "fsdp"], env=size)
    assert_same_bits(results_in(run.output, 4), under_torchrun(tmp_path / "plain", script, "fsdp", workers=4, **size))


@pytest.mark.parametrize(
    ("name", "imports"),
    [("with_trainer", "from transformers import GPT2LMHeadModel, Trainer"), ("with_lightning", "import lightning")],
    ids=["trainer", "lightning"],
)
def test_150_faults_under_each_framework(storm, tmp_path, name, imports):
    script, environment = frameworks.FRAMEWORKS / f"{name}.py", {**frameworks.OFFLINE, "EPOCHS": "180"}
    # The harness would hide the script's imports from the standbys, and each restart would repeat them.
    entry = f"import runpy\n{imports}\nkept = runpy.run_path({str(frameworks.HARNESS)!r}, run_name='__main__')"
    run = storm(FIFTY * 3, script=write_script(tmp_path, entry), args=[*PACE, script], env=environment)
    torchrun(tmp_path / "plain", script, **environment)
    frameworks.assert_same(frameworks.results_in(run.output), frameworks.results_in(tmp_path / "plain"))


def test_50_faults_for_a_script_that_is_only_watched(storm, tmp_path):
    script, size = SCRIPTS / "resumes_by_itself.py", {"EPOCHS": "40"}
    calm = under_torchrun(tmp_path / "plain", script, **size)
    # Each quick fault in a row doubles the wait before such a script's next attempt. So ten jobs get five each.
    for job in range(10):
        options = {"script": HARNESS, "args": [*PACE, script], "env": size, "output": f"out-{job}"}
        assert_same_bits(results_in(storm(FIFTY[job::10], protection="Watched", **options).output), calm)
