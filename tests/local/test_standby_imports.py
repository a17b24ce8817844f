"""Which imports a standby runs, and which it leaves to each worker. Forks of this process stand in for it."""

import json
import os
import socket
import sys
import textwrap

import numpy.random  # noqa: F401 (as in a standby)
import pytest
import torch  # noqa: F401

from ddpjob.agent.spawn.standby import leading
from ddpjob.agent.spawn.standby.record import Record
from ddpjob.agent.spawn.standby.trial import Trials
from support.local import write_script


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Writes files. Those in `site-packages` count as installed."""
    for name in ("first", "second"):
        write_script(tmp_path, "value = 1", f"site-packages/{name}.py")
    (tmp_path / "out").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    monkeypatch.syspath_prepend(tmp_path)
    return lambda name, text: write_script(tmp_path, text, name)


def harms_of(script):
    """Of each leading statement, tried in turn in a fork."""
    ours, theirs = socket.socketpair()
    if (pid := os.fork()) == 0:
        try:
            os.setsid()
            ours.close()
            trials = Trials(Record(), "out", theirs)
            harms = [trials.run(each).harm for each in leading.plan_for("script", script).statements]
            theirs.sendall(json.dumps([harms, "suspect" in sys.modules]).encode())
        finally:
            os._exit(0)
    theirs.close()
    with ours, ours.makefile() as answer:
        ours.settimeout(60)
        found = json.load(answer)
    os.waitpid(pid, 0)
    return found


@pytest.mark.parametrize(
    ("body", "harm"),
    [
        ("threading.Thread(target=print).start()", "starts a thread"),
        ("libc = ctypes.CDLL(None); libc.pthread_create(bytes(8), None, libc.pause, None)", "starts a thread"),
        ("subprocess.run(['touch', 'made'])", "starts a process"),
        ("open('made', 'a').close()", "writes"),
        ("kept = open(__file__)", "suspect.py open"),
        ("kept = tempfile.TemporaryDirectory(prefix='made', dir='.')", "keeps a temporary file"),
        ("kept = multiprocessing.Lock()", "a lock between processes"),
        ("os.path.exists('out/checkpoint')", "in the output folder"),
        ("os.listdir('out')", "in the output folder"),
        ("os.getenv('MASTER_PORT')", "reads MASTER_PORT"),
        ("'RANK' in os.environ", "reads RANK"),
        ("kept = os.environ.copy()", "reads the whole environment"),
        ("os.environ['CHOSEN'] = 'other'", "changes CHOSEN"),
        ("random.random()", "random generator"),
        ("torch.manual_seed(1234)", "random generator"),
        ("numpy.random.rand()", "random generator"),
        ("import first; first.value = 2", "replaces first.value"),
        ("sys.exit(2)", "fails with SystemExit"),
        ("os._exit(0)", "ends the process"),
        ("tempfile.TemporaryDirectory(prefix='made', dir='.').cleanup(); os.getenv('HF_HOME'); print(sys.argv)", None),
    ],
)
def test_an_import_that_only_a_worker_may_run_is_dropped_and_leaves_nothing(project, tmp_path, body, harm):
    modules = "ctypes, multiprocessing, os, random, subprocess, sys, tempfile, threading, numpy, torch"
    project("site-packages/suspect.py", f"import {modules}\n{body}")
    script = project("train.py", "from first import value\nos.environ['CHOSEN'] = 'this'\nimport suspect")
    (*before, found), is_loaded = harms_of(script)
    assert (before, is_loaded) == ([None, None], harm is None)
    assert found is None if harm is None else harm in found
    assert not list(tmp_path.glob("made*"))


INERT = """
    import first
    SIZE: int = 2 * 3
    log = logging.getLogger(__name__)
    class Model(first.Base):
        def forward(self): ...
    if __name__ == "__main__":
        main()
"""


@pytest.mark.parametrize(
    ("script", "own", "expected"),
    [
        ('"""Doc."""\nfrom __future__ import annotations\nimport first as one, second', "", ["first", "second"]),
        ("import first\nos.environ['A'] = 'b'\nimport second", "", ["first", "A", "second"]),
        ("import first\nos.environ['A'] = sys.argv[1]\nimport second", "", ["first"]),
        ("import first\nimport missing\nimport second", "", ["first"]),
        ("import first\nif __name__ == '__main__':\n    main()\nimport second", "", ["first"]),
        ("from package import own\nimport second", INERT, ["first", "second"]),
        ("import package.own\nimport second", "import first\nos.environ.update(A='b')", ["first"]),
        ("import package.own\nimport second", "import first\nargs = parser.parse_args()", ["first"]),
        ("import package.own\nimport second", "import first\ndef broken(", []),
    ],
)
def test_leading_imports_end_where_the_jobs_own_code_does_something(project, script, own, expected):
    project("package/own.py", textwrap.dedent(own))
    plan = leading.plan_for("script", project("train.py", script))
    assert [each.module or each.variable for each in plan.statements] == expected


def test_a_module_entry_begins_with_its_package(project):
    project("package/__init__.py", "import first")
    project("package/__main__.py", "from . import own")
    project("package/own.py", "import second")
    assert [each.module for each in leading.plan_for("module", "package").statements] == ["first", "second"]
