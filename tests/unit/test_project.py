import hashlib
import os
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from ddpjob.agent.setup import workplace
from ddpjob_operator import Error
from ddpjob_operator.client.project import Project, pack


def make(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def test_the_files_are_those_that_git_would_add(tmp_path):
    names = "a.log keep.log data/x data/keep.log deep/data deep/build/y build/z sub/a.tmp sub/b.log top.txt sub/top.txt"
    names = [*names.split(), "na me.py", "é.py", "#x", "docs/a/b.md", "docs/c.py", "out/keep/k", "out/drop", "mine"]
    names += ["conf/key.log", "conf/a.py", "set/labels.json", "set/x/y.json", "set/z"]
    make(tmp_path / "project", dict.fromkeys(names, ""))
    ignores = {
        ".gitignore": "*.log\ndata/\n\\#x\nbroken\\\n",
        "project/.gitignore": "\ufeff!keep.log\r\n/top.txt\r\n/build  \r\ndocs/**/*.md\r\nout/*\r\n!out/keep\r\n"
        "!conf/\nset/**\n!set/labels.json\n",
        "project/sub/.gitignore": "*.tmp\n!b.log\n",
    }
    subprocess.run(["git", "init", "-q", make(tmp_path, ignores)], check=True)
    (tmp_path / ".git/info/exclude").write_text("mine\n")
    listed = subprocess.check_output(
        ["git", "ls-files", "-zo", "--exclude-standard"], cwd=tmp_path / "project", text=True
    )
    assert sorted(Project.find(tmp_path / "project").files) == sorted(listed.split("\0")[:-1])
    assert "sub/b.log" in listed and "data/keep.log" not in listed


def test_secrets_and_environments_stay_whatever_the_ignore_files_say(tmp_path):
    files = ["train.py", ".env", "sub/.env.local", ".git/config", "env/pyvenv.cfg", "env/lib/a.py", "token", "big.bin"]
    ignores = {".gitignore": "!.env\ntoken\n".encode("utf-16"), ".ddpjobignore": "*.bin"}
    project = Project.find(make(tmp_path, dict.fromkeys(files, "secret") | ignores))
    assert sorted(project.files) == [".ddpjobignore", ".gitignore", "train.py"]


def test_a_pod_gets_the_same_files_with_their_links_and_modes(tmp_path, monkeypatch):
    folder = make(tmp_path / "project", {"run.sh": "echo", "pkg/naïve name.py": b"\x00\xff", ".env": "secret"})
    (folder / "run.sh").chmod(0o755)
    (folder / "alias").symlink_to(folder / "pkg")
    (folder / "hidden").symlink_to(".env")
    (folder / "outside").symlink_to(tmp_path)
    project = Project.find(folder)
    assert project.left_out == [f"outside is not shipped: it is a link to {tmp_path}, outside the project"]
    archive = pack(project, {})
    os.utime(folder / "run.sh", (1, 1))
    assert pack(project, {}) == archive

    monkeypatch.chdir(make(tmp_path / "pod", {"run.sh": "the image's", "own.py": ""}))
    config = SimpleNamespace(
        code_dir=make(tmp_path / "mount", {"part-00": archive[:50], "part-01": archive[50:]}),
        archive_sha256=hashlib.sha256(archive).hexdigest(),
        entry="module",
        requirements=None,
        output_dir=tmp_path / "out",
    )
    workplace.prepare(config, tmp_path)
    assert (Path("alias/naïve name.py").read_bytes(), Path("run.sh").read_text()) == (b"\x00\xff", "echo")
    assert (os.access("run.sh", os.X_OK), Path("own.py").exists(), Path("hidden").exists()) == (True, True, False)
    (config.code_dir / "part-01").write_bytes(b"other")
    with pytest.raises(Exception, match="not the archive that the job was given"):
        workplace.prepare(config, tmp_path)


def test_past_the_limit_the_largest_files_are_named(tmp_path):
    make(tmp_path, {"train.py": "", "data/a.bin": bytes(15 * 2**20), "b.pt": bytes(6 * 2**20)})
    with pytest.raises(Error, match=r"21.0 MiB, and up to 20 MiB .* data/a.bin \(15.0 MiB\), b.pt \(6.0 MiB\), train"):
        Project.find(tmp_path)


def test_a_home_folder_is_not_shipped(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    with pytest.raises(Error, match="holds your home folder"):
        Project.find(tmp_path)
