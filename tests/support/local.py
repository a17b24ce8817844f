"""Runs the real `ddpjob run`, and finds the processes that it has started."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import textwrap
import uuid
from pathlib import Path

import yaml

from ddpjob_operator.local.claims import Output
from support.trainee import TRAINEE, Trainee
from support.waiting import wait_for

DDPJOB = Path(sys.executable).with_name("ddpjob")
# Works without an install too, with trainer/ and operator/ on PYTHONPATH.
_START = [DDPJOB] if DDPJOB.exists() else ["-m", "ddpjob_operator"]
COMMAND = [sys.executable, *_START]
ROOT = Path(__file__).parents[2]

__all__ = ["COMMAND", "DDPJOB", "ROOT", "TRAINEE", "LocalRun", "write_script"]


def write_script(folder, text, name="train.py"):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(textwrap.dedent(text))
    return name


class LocalRun(Trainee):
    def __init__(self, folder, *arguments, output="out", env=None, python=sys.executable, uri=None, **spec):
        """Keywords are a manifest's spec, as in `script=..., nodes=2`."""
        self.output = folder / output if uri is None else Output.at(uri).folder_of_node(0)
        self._status_file = (self.output if uri is None else self.output.parent) / "status.json"
        self._mark = uuid.uuid4().hex
        self._log = folder / f"{self._mark}.log"
        if spec:
            manifest = {"apiVersion": "ddpjob.dev/v1", "kind": "DDPJob", "metadata": {"name": "test"}, "spec": spec}
            (folder / f"{self._mark}.yaml").write_text(yaml.safe_dump(json.loads(json.dumps(manifest, default=str))))
            arguments = (*arguments, f"{self._mark}.yaml")
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                [
                    python,
                    *_START,
                    "run",
                    "--output-dir",
                    uri or self.output,
                    "--metrics-port",
                    "0",
                    *map(str, arguments),
                ],
                cwd=folder,
                env={**os.environ, "TEST_RUN_MARK": self._mark, **(env or {})},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    @property
    def printed(self):
        return self._log.read_text(errors="replace")

    @property
    def status(self):
        return json.loads(self._status_file.read_text()) if self._status_file.exists() else {}

    def describe(self):
        return f"{self.printed[-6000:]}\n{self.status}"

    def ends(self, code, seconds=180):
        wait_for(lambda: self.process.poll() is not None, lambda: f"the end of the run\n{self.describe()}", seconds)
        assert self.process.returncode == code, self.describe()
        assert self.processes() == {}
        return self.status

    def succeeds(self):
        status = self.ends(0)
        assert status["phase"] == "Succeeded"
        return status

    def fails(self):
        status = self.ends(1)
        assert status["phase"] == "Failed"
        return status

    def processes(self):
        """The names of all live processes that this run has started, by their id."""
        found = {}
        for entry in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if f"TEST_RUN_MARK={self._mark}".encode() in (entry / "environ").read_bytes():
                    found[int(entry.name)] = (entry / "comm").read_text().strip()
        return found

    def worker(self, rank):
        attempt = self.steps()[-1].attempt
        return wait_for(lambda: [each.pid for each in self.steps(rank) if each.attempt == attempt], "the worker")[-1]

    def warm_process(self, rank):
        return parent_of(self.worker(rank))

    def agent(self, rank):
        return parent_of(self.warm_process(rank))

    def close(self):
        for pid in self.processes():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.process.wait()


def parent_of(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])
