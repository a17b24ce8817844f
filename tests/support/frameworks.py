"""Runs the scripts in scripts/frameworks in forked workers: as they are, or under the hooks that a job installs."""

import contextlib
import os
import random
import runpy
import sys

import pytest
import torch

from ddpjob.agent.spawn import hooks
from ddpjob.session.session import Session
from support.trainee import FULL_STORMS, SCRIPTS, Trainee
from support.workers import Killed, on_workers

FRAMEWORKS = SCRIPTS / "frameworks"
HARNESS = FRAMEWORKS / "harness.py"
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "WANDB_MODE": "offline"}
EVERY_STEPS = 2


class Attempts(Trainee):
    """The attempts of one job, without an agent. So a kill goes back to the last commit."""

    def __init__(self, folder, script, *arguments, is_protected=True, launch=on_workers):
        folder.mkdir(exist_ok=True)
        self.output, self.count = folder, 0
        self._command, self._is_protected, self._launch = [str(script), *arguments], is_protected, launch

    def run(self, kill=None, workers=2, is_new_job=False, **environment):
        """One attempt. Returns, by rank, why it is not exact, or None."""
        self.count += 1

        def work():
            os.chdir(self.output)
            if self._is_protected:
                hooks.install()
            sys.argv = [str(HARNESS), *["--kill", kill] * self.count * bool(kill), *self._command]
            runpy.run_path(str(HARNESS), run_name="__main__")
            return Session.active.inexact if Session.active else "not protected"

        job = {
            "DDPJOB_OUTPUT_DIR": self.output,
            "DDPJOB_ATTEMPT": self.count,
            "DDPJOB_SEED": 1,
            "DDPJOB_FURTHEST_STEP": 0 if is_new_job else len(self.steps()),
            "DDPJOB_CHECKPOINT_EVERY_STEPS": EVERY_STEPS,
        }
        launcher = {"TORCHELASTIC_RUN_ID": "test", "GROUP_RANK": 0, "RESULTS": self.output}
        return self._launch(workers, work, **{**OFFLINE, **launcher, **job, **environment})

    def is_killed(self, kill, **options):
        with pytest.raises(Killed):
            self.run(kill, **options)

    def log(self):
        with contextlib.suppress(FileNotFoundError):
            return (self.output / "train.log").read_text()
        return ""


def random_kills(name):
    """Seeded. Each attempt gets far enough to commit, and all together stay within 22 optimizer steps."""
    chance, (count, most) = random.Random(name), (5, 5) if FULL_STORMS else (2, 11)
    return [f"{chance.randrange(2)},step,{chance.randint(5, most)}" for _ in range(count)]


def results_in(folder, workers=2):
    return [torch.load(folder / f"rank-{rank}.pt", weights_only=False) for rank in range(workers)]


def assert_same(first, second, path="result"):
    """To the last bit."""
    if isinstance(first, dict | list | tuple):
        keys = first.keys() if isinstance(first, dict) else range(len(first))
        assert len(first) == len(second), f"{path}: {first} and {second}"
        for key in keys:
            assert_same(first[key], second[key], f"{path}[{key!r}]")
    else:
        assert torch.equal(first, second) if isinstance(first, torch.Tensor) else first == second, (path, first, second)


def assert_survives(folder, script, *arguments, kills, workers=2, launch=on_workers, **environment):
    """With `kills` it ends as the plain script does without. Returns the killed job."""
    plain = Attempts(folder / "plain", script, *arguments, is_protected=False, launch=launch)
    killed = Attempts(folder / "killed", script, *arguments, launch=launch)
    plain.run(workers=workers, **environment)
    for kill in kills:
        killed.is_killed(kill, workers=workers, **environment)
    assert killed.run(workers=workers, **environment) == [None] * workers
    assert_same(results_in(killed.output, workers), results_in(plain.output, workers))
    assert "resuming at step" in killed.log()
    assert "WARNING" not in killed.log()
    return killed
