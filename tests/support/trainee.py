"""Reads and steers scripts/trainee.py through its output folder, on this machine or on the cluster's volume."""

import json
import os
from pathlib import Path
from typing import NamedTuple

import torch

from support.waiting import wait_for

SCRIPTS = Path(__file__).parents[1] / "scripts"
TRAINEE = SCRIPTS / "trainee.py"
FULL_STORMS = bool(os.environ.get("DDPJOB_TEST_FULL_STORMS"))


class Step(NamedTuple):
    attempt: int
    step: int
    workers: int
    pid: int
    time: float


class Trainee:
    output: Path

    def steps(self, rank=0):
        log = self.output / f"steps-{rank}.log"
        lines = log.read_text().split("\n")[:-1] if log.exists() else []
        return [Step(*map(int, line.split()[:4]), float(line.split()[4])) for line in lines]

    def repeated_steps(self):
        steps = [each.step for each in self.steps()]
        return len(steps) - len(set(steps))

    def trains(self, after_attempt=0, workers=None, seconds=90):
        """Waits until a later attempt has got further than any before it, and returns its latest step."""

        def progress():
            steps = self.steps()
            if steps and steps[-1].attempt > after_attempt and workers in (None, steps[-1].workers):
                earlier = max((each.step for each in steps if each.attempt < steps[-1].attempt), default=0)
                return steps[-1] if steps[-1].step > earlier + 2 else None
            return None

        return wait_for(progress, lambda: f"new steps after attempt {after_attempt}\n{self.describe()}", seconds)

    def ready_spare(self):
        """Waits for one, and returns its pod's name."""

        def spares():
            return [spare["pod"] for spare in self.status.get("spares", []) if spare["ready"]]

        return wait_for(spares, lambda: f"a spare\n{self.describe()}", 120, interval=0.2)[0]

    def hurry(self):
        """Ends the pauses that --pace puts between steps."""
        (self.output / "hurry").touch()

    def weights(self):
        return torch.load(self.output / "model.pt", weights_only=True)

    def history(self):
        return [json.loads(line) for line in (self.output / "metrics.jsonl").read_text().splitlines()]

    def describe(self):
        raise NotImplementedError


def assert_same_bits(first, second):
    assert first.keys() == second.keys()
    assert all(torch.equal(first[key], second[key]) for key in first)
