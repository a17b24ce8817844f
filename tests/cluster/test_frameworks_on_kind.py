"""Unchanged Trainer and Lightning scripts, in an image that has only torch."""

import subprocess
import sys
from importlib import metadata

import pytest
from packaging.requirements import Requirement

from support.cluster import CLAIM, VOLUME, ClusterJob, config_map, kubectl
from support.frameworks import FRAMEWORKS, HARNESS, OFFLINE, assert_same, results_in
from support.local import ROOT
from support.protected import torchrun

WHEELS = {"with_trainer": ["transformers", "accelerate"], "with_lightning": ["lightning"]}


def requirements_on_volume(folder, packages):
    """A pod here reaches no package index. This follows the dependencies itself, or pip would download torch too."""
    pip, wheels = [sys.executable, "-m", "pip", "--quiet"], VOLUME / "wheels"
    wanted, seen = list(map(Requirement, [*packages, "setuptools"])), set()  # torch asks for a newer one
    while wanted:
        if (one := wanted.pop()) not in seen and one.name != "torch":
            seen.add(one)
            extras = [{"extra": extra} for extra in ("", *one.extras)]
            needs = map(Requirement, metadata.requires(one.name) or ())
            wanted += [each for each in needs if not each.marker or any(map(each.marker.evaluate, extras))]
    download = ["download", "--no-deps", "-c", ROOT / "constraints.txt", "-d", wheels, *{each.name for each in seen}]
    subprocess.run([*pip, *download], check=True)
    (file := folder / "requirements.txt").write_text("\n".join(["--no-index", "-f /ddpjob/volume/wheels", *packages]))
    return file


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("name", ["with_trainer", "with_lightning"])
@pytest.mark.soak
def test_losing_pod_0_and_a_suspension_repeat_no_step(tmp_path, torch_image, name):
    script, requirements = FRAMEWORKS / f"{name}.py", requirements_on_volume(tmp_path, WHEELS[name])
    # One thread, as in the reference.
    environment = {**OFFLINE, "EPOCHS": "40", "OMP_NUM_THREADS": "1", "PIP_COMPILE": "false"}
    job = ClusterJob.apply(
        "framework",
        image=torch_image,
        code={**config_map("framework", HARNESS, script, requirements), "requirements": requirements.name},
        script=HARNESS.name,
        args=["--pace", "0.5", script.name],
        env=[{"name": key, "value": value} for key, value in environment.items()],
        nodes=2,
        checkpoint=CLAIM,
    )
    job.trains(seconds=400)
    kubectl("delete", "pod", job.pod_names()[0], "--wait=false")
    job.trains(after_attempt=1, seconds=400)
    assert (job.status["lastFailure"]["reason"], job.repeated_steps()) == ("PodLost", 0)
    job.patch(suspend=True)
    job.wait(lambda status: status["phase"] == "Suspended")
    job.patch(suspend=False)
    job.trains(after_attempt=2, seconds=400)
    job.hurry()
    status = job.ends("Succeeded")
    assert (status["restarts"], status["protection"], job.repeated_steps()) == (0, "Exact", 0)
    torchrun(tmp_path / "plain", script, **environment)
    assert_same(results_in(job.output), results_in(tmp_path / "plain"))
