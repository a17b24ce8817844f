import os
import re
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest
import torch

from support.local import ROOT
from support.page import chromium, drawn, opened, serving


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
def test_an_install_from_a_wheel_trains_and_shows_its_page_and_one_from_git_has_the_same_files(repository, tmp_path):
    run(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, repository)
    (wheel,) = tmp_path.glob("*.whl")
    venv.create(tmp_path / "venv", symlinks=True)
    tools, packages = tmp_path / "venv/bin", next((tmp_path / "venv/lib").glob("*/site-packages"))
    pip = (sys.executable, "-m", "pip", "--python", tools / "python")
    # The largest packages are borrowed from this environment, since installing them would take minutes.
    for name in ("torch", "sympy", "networkx", "numpy", "kubernetes"):
        for folder in Path(torch.__file__).parents[1].glob(f"{name}*"):
            (packages / folder.name).symlink_to(folder)

    def install(source, *options):
        run(*pip, "install", "--no-compile", "-c", ROOT / "constraints.txt", *options, f"ddpjob[trainer] @ {source}")
        files = [*tools.glob("*ddpjob"), *packages.glob("ddpjob/**/*"), *packages.glob("ddpjob_operator/**/*")]
        return {file: file.read_bytes() for file in files if file.is_file() and file.suffix != ".pyc"}

    from_wheel = install(wheel.as_uri())
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    printed = run(tools / "ddpjob", "run", "-m", "ddpjob.examples.linear_regression", cwd=tmp_path, env=environment)
    weights = re.search(r"w1=(\S+) w2=(\S+) b=(\S+)", printed).groups()
    assert list(map(float, weights)) == pytest.approx([2, -3.5, 3.7], abs=0.01)
    server = serving("ddpjob-runs", program=tools / "ddpjob", cwd=tmp_path, env=environment)
    with server as url, chromium() as browser, opened(browser, url) as page:
        page.get_by_role("link", name="linear-regression").click()
        assert len(drawn(page, "loss")[0]) > 100
    run(*pip, "uninstall", "--yes", "ddpjob")
    assert not any(file.exists() for file in from_wheel)
    assert install(f"git+file://localhost{repository}", "--no-deps") == from_wheel
    shutil.rmtree(tmp_path / "venv")
