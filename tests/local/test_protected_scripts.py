"""With `protect` and faults, a script ends in the same bits as without both under plain torchrun."""

import itertools
import os
import random
import re
import signal

import pytest

from support.local import parent_of
from support.protected import HARNESS, PROTECTED, results_in, under_torchrun
from support.trainee import FULL_STORMS, assert_same_bits
from support.waiting import wait_for

KILLS, EVERY_STEPS = (12, 2) if FULL_STORMS else (4, 3)


def train_with_kills(start, name, *arguments, nodes=1, workers=2, harness=()):
    chance = random.Random(name)
    # So many steps after the attempt's start, and then so many of the script's lines.
    moments = [(chance.randrange(workers), chance.randint(4, 48 // KILLS), chance.randrange(12)) for _ in range(KILLS)]
    kills = [word for moment in moments for word in ("--kill", ",".join(map(str, moment)))]
    run = start(
        script=HARNESS,
        args=[*kills, *harness, PROTECTED / f"{name}.py", *arguments],
        nodes=nodes,
        workersPerNode=workers // nodes,
        checkpoint={"everySteps": EVERY_STEPS},
        failurePolicy={"maxRestarts": KILLS},
    )
    status = run.succeeds()
    assert (status["restarts"], status["protection"]) == (KILLS, "Exact"), run.describe()
    assert len(set(re.findall(r"resuming at step (\d+)", run.printed))) >= KILLS // 2, run.describe()
    lost = [killed["lastStep"] - resumed["firstStep"] for killed, resumed in itertools.pairwise(status["attempts"])]
    assert max(lost) <= 2 * EVERY_STEPS, run.describe()  # a kill may cut the newest save short
    assert "WARNING" not in run.printed
    return results_in(run.output, workers)


@pytest.mark.parametrize(
    "name", ["epochs", "steps", "accumulation", "gan", "augmentation", "with_accelerate", "early_stopping"]
)
@pytest.mark.soak("with_accelerate", "augmentation", "early_stopping", "gan")
@pytest.mark.storm
def test_a_killed_script_ends_in_the_same_bits(start, tmp_path, name):
    assert_same_bits(train_with_kills(start, name), under_torchrun(tmp_path / "plain", PROTECTED / f"{name}.py"))


@pytest.mark.storm
def test_a_script_with_no_seed_starts_the_same_in_every_attempt(start, tmp_path):
    harness = ("--draws", tmp_path)
    killed = train_with_kills(start, "unseeded", nodes=2, harness=harness)
    unbroken = under_torchrun(tmp_path / "plain", PROTECTED / "unseeded.py", harness=harness, PYTHONHASHSEED="0")
    assert_same_bits(killed, unbroken)


@pytest.mark.storm
def test_four_workers_with_batch_norm_end_in_the_same_bits(start, tmp_path):
    killed = train_with_kills(start, "epochs", "--batch-norm", nodes=2, workers=4)
    assert_same_bits(killed, under_torchrun(tmp_path / "plain", PROTECTED / "epochs.py", "--batch-norm", workers=4))


def test_planned_stops_repeat_no_step_and_a_lost_node_resumes_from_the_other(start, tmp_path):
    options = {"script": HARNESS, "args": ["--pace", "0.03", PROTECTED / "unseeded.py"], "nodes": 2}
    first = start(**{**options, "args": ["--draws", tmp_path, *options["args"]]})
    first.trains()
    os.kill(first.agent(0), signal.SIGTERM)
    first.trains(after_attempt=1)
    first.process.send_signal(signal.SIGINT)
    first.ends(128 + signal.SIGINT)
    stopped_at = len(first.steps())
    assert first.repeated_steps() == 0

    second = start(**options)  # another job, which finds the first one's seed in the folder
    wait_for(lambda: len(second.steps()) > stopped_at + 8, second.describe)
    assert second.repeated_steps() == 0
    os.kill(parent_of(parent_of(second.steps()[-1].pid)), signal.SIGKILL)
    second.hurry()
    assert second.succeeds()["protection"] == "Exact"
    assert "from the snapshot of rank 1" in second.printed
    harness = ("--draws", tmp_path)
    unbroken = under_torchrun(tmp_path / "plain", PROTECTED / "unseeded.py", harness=harness, PYTHONHASHSEED="0")
    assert_same_bits(results_in(second.output), unbroken)
