import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from support.local import ROOT


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The files that git would ship, committed or not, as a repository of their own."""
    copy = tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    for command in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "all"],
    ):
        run("git", *command, cwd=copy)
    return copy


@pytest.mark.timeout(900)
def test_an_install_from_a_wheel_and_one_from_git_both_train(repository, tmp_path):
    run(sys.executable, "-m", "build", "--outdir", tmp_path, repository)
    (wheel,) = tmp_path.glob("*.whl")
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    tools = tmp_path / "venv/bin"
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    # torch alone is borrowed from this environment, since installing it would take minutes.
    packages = next((tmp_path / "venv/lib").glob("*/site-packages"))
    for folder in Path(torch.__file__).parents[1].glob("torch*"):
        (packages / folder.name).symlink_to(folder)
    for source in (wheel.as_uri(), f"git+file://localhost{repository}"):
        run(tools / "pip", "install", "--no-compile", "-c", ROOT / "constraints.txt", f"ddpjob[trainer] @ {source}")
        printed = run(tools / "ddpjob", "run", "-m", "ddpjob.examples.linear_regression", cwd=tmp_path, env=environment)
        weights = re.search(r"w1=(\S+) w2=(\S+) b=(\S+)", printed).groups()
        assert list(map(float, weights)) == pytest.approx([2, -3.5, 3.7], abs=0.01)
        run(tools / "pip", "uninstall", "--yes", "ddpjob")
        assert not (tools / "ddpjob").exists()
    shutil.rmtree(tmp_path / "venv")
