"""`ddpjob download`, `checkpoints` and `report` with no cluster: from a folder, and from a real S3 server."""

import contextlib
import json
import os
import pickle
import pty
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from ddpjob import load_weights
from ddpjob.storage.buckets.checkpoints import Checkpoints
from ddpjob.storage.buckets.client import Bucket
from ddpjob.storage.buckets.mirror import Mirror
from ddpjob.storage.manifest import verify
from ddpjob.storage.store import Store
from ddpjob_operator import Error, LocalClient
from ddpjob_operator.client import reader_script
from ddpjob_operator.client.checkpoints import checkpoints_in
from ddpjob_operator.client.command import main
from ddpjob_operator.client.downloading import download
from ddpjob_operator.client.outputs import File, Output, output_at
from ddpjob_operator.client.reader import Remote
from support.local import COMMAND, ROOT
from support.stores import InBucket, OnVolume
from support.trainee import assert_same_bits


class Place:
    """An output folder, filled as a job fills it."""

    def __init__(self, folder, uri):
        self.folder, self.name = folder, uri or str(folder)
        folder.mkdir()
        self.store = InBucket(uri, folder.parent) if uri else OnVolume(folder)
        self._mirror = uri and Mirror(Bucket(uri), folder, pytest.fail)

    def write(self, name, text):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_text(text)
        os.utime(self.folder / name, (1000, 1000 + len(text)))
        if self._mirror:
            self._mirror.push(is_urgent=True)


@pytest.fixture(params=["volume", "bucket"])
def place(request, tmp_path):
    return Place(tmp_path / "source", request.getfixturevalue("s3").new_uri() if request.param == "bucket" else None)


@pytest.fixture
def ddpjob(tmp_path, monkeypatch, capfd):
    """Checks the exit code, and returns all that was printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "no-kubeconfig"))

    def run(*arguments, code=0):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        printed = result.output + capfd.readouterr().err
        assert result.exit_code == code, printed
        return printed

    return run


def steps_in(folder):
    return sorted(verify(each).step for each in Path(folder).glob("checkpoints/step-*"))


def test_a_download_has_the_files_the_newest_checkpoint_and_the_named_ones(place, ddpjob):
    for step in (1, 2, 3):
        place.store.commit(step, keep=3)
    for step in (2, 1):  # a name may go back to an earlier step
        place.store.commit(step, name="best")
    place.write("plots/é 1.txt", "hello")
    place.write("checkpoints/mine.pt", "")
    listed = json.loads(ddpjob("checkpoints", place.name, "-o", "json"))["items"]
    assert [(each["step"], each["name"]) for each in listed] == [(3, None), (2, None), (1, None), (1, "best")]
    assert ddpjob("checkpoints", place.name).splitlines()[-1].split()[-2:] == ["complete", "checkpoints/best"]

    assert ddpjob("download", place.name, "copy") == "copy\n"
    assert (steps_in("copy"), verify(Path("copy/checkpoints/best")).step) == ([3], 1)
    own = Path("copy/plots/é 1.txt")
    assert (own.read_text(), own.stat().st_mtime, Path("copy/checkpoints/mine.pt").exists()) == ("hello", 1005, True)

    fetched = {path: path.stat().st_ino for path in (own, *Path("copy").rglob("*.safetensors"))}
    place.store.commit(4, name="best")
    ddpjob("download", place.name, "copy", "--all-checkpoints")
    assert (steps_in("copy"), verify(Path("copy/checkpoints/best")).step) == ([1, 2, 3], 4)
    assert fetched == {path: path.stat().st_ino for path in fetched}


def test_a_download_takes_only_what_is_asked_for_and_says_what_there_is(place, ddpjob):
    for step in (1, 2):
        place.store.commit(step)
    place.store.commit(1, name="best")
    place.write("model.pt", "weights")
    place.write("train.log", "lines")
    ddpjob("download", place.name, "a", "--only", "*.pt")
    assert [path.name for path in Path("a").iterdir()] == ["model.pt"]
    ddpjob("download", place.name, "b", "--only", "checkpoints/best/")
    assert (steps_in("b"), verify(Path("b/checkpoints/best")).step) == ([], 1)
    ddpjob("download", place.name, "c", "--step", 1)
    assert steps_in("c") == [1]
    assert "The steps are: 1, 2" in ddpjob("download", place.name, "d", "--step", 7, code=1)
    assert "has: checkpoints, model.pt, train.log" in ddpjob("download", place.name, "d", "--only", "modle.pt", code=1)
    ddpjob("download", place.name, "c")
    assert "would be taken in place of step 1" in ddpjob("download", place.name, "c", "--step", 1, code=1)
    assert "cannot write to a/model.pt" in ddpjob("download", place.name, "a/model.pt", code=1)


def test_a_damaged_checkpoint_never_arrives(place, ddpjob):
    first, second = place.store.commit(1), place.store.commit(2)
    place.store.change(f"{second}/model.safetensors", lambda data: b"x" + data[1:])
    assert "model.safetensors does not match its checksum" in ddpjob("download", place.name, "a")
    assert [path.name for path in Path("a/checkpoints").iterdir()] == [first]
    place.store.change(f"{first}/state.pt", lambda data: None)
    assert "damaged" in ddpjob("checkpoints", place.name).splitlines()[-1]
    assert f"error: the checkpoint 'checkpoints/{first}' is damaged" in ddpjob("download", place.name, "b", code=1)


def test_a_checkpoint_that_was_set_aside_is_listed_and_comes_only_when_asked_for(place, ddpjob):
    place.store.commit(1)
    later = place.store.commit(2)
    if isinstance(place.store, InBucket):
        Bucket(place.name).put(f"checkpoints/{later}/set-aside", b"")
    else:
        (place.folder / "checkpoints" / later).rename(place.folder / f"checkpoints/set-aside-{later}-0123abcd")
    assert "set aside" in ddpjob("checkpoints", place.name).splitlines()[1]
    ddpjob("download", place.name, "copy", "--all-checkpoints")
    assert len(list(Path("copy/checkpoints").iterdir())) == 1
    ddpjob("download", place.name, "copy", "--step", 2)
    assert (steps_in("copy"), verify(next(Path("copy/checkpoints").glob("set-aside-*"))).step) == ([1], 2)


@pytest.mark.parametrize("moment", ["manifest.json", "model.safetensors"])
def test_a_checkpoint_that_the_job_removes_meanwhile_gives_way_to_its_successor(place, tmp_path, moment):
    place.store.commit(1, keep=1)
    output = output_at(place.name)
    read = output.chunks

    def read_after_a_commit(name):
        if name.endswith(moment):
            place.store.commit(2, keep=1)
        return read(name)

    output.chunks = read_after_a_commit
    copy = download(lambda: output, tmp_path / "copy")
    assert (steps_in(copy), len(list((copy / "checkpoints").iterdir()))) == ([2], 1)


def test_a_listing_finds_the_successor_of_a_checkpoint_that_vanishes_under_it(tmp_path, monkeypatch):
    store, output, list_folder = OnVolume(tmp_path), output_at(tmp_path), Path.iterdir
    first = store.commit(1, keep=1)

    def list_after_a_commit(folder):
        if folder.name == first:
            store.commit(2, keep=1)
        return list_folder(folder)

    monkeypatch.setattr(Path, "iterdir", list_after_a_commit)
    assert [(each.step, each.state) for each in checkpoints_in(output)] == [(2, "complete")]


def test_frozen_weights_come_with_their_checkpoint(place, tmp_path):
    stored = ROOT / "tests/stored/format-3"
    shutil.copytree(stored, place.folder, dirs_exist_ok=True)
    if isinstance(place.store, InBucket):
        Checkpoints(Bucket(place.name)).send(Store(stored).latest()[None])
    assert_same_bits(load_weights(download(lambda: output_at(place.name), tmp_path / "copy")), load_weights(stored))


def test_no_name_and_no_link_leads_a_write_out_of_the_target(tmp_path, capsys):
    outside, target = tmp_path / "outside", tmp_path / "target"
    outside.mkdir()
    target.mkdir()
    (outside / "kept").write_text("kept")
    (target / "door").symlink_to(outside)
    (target / "window").symlink_to(outside / "kept")
    files = ["../outside/a", f"{outside}/b", "x/../../outside/c", "door/d", "nul\0", "door/new/e"]
    links = {"up": "../outside", "absolute": str(outside), "through": "door/kept", "../outside/link": "fine"}

    class Hostile:
        def files(self, folder):
            plain = dict.fromkeys([*files, "fine", "window", "up/f"], File(4, ""))
            return plain | {name: File(0, "", to) for name, to in links.items()}

        def chunks(self, name, start):
            yield b"evil"

        def changed(self, name):
            return 0

    download(lambda: Output("a job", Hostile()), target)
    assert [(path.name, path.read_text()) for path in outside.iterdir()] == [("kept", "kept")]
    assert sorted(path.name for path in target.iterdir()) == ["door", "fine", "up", "window"]
    assert [path.name for path in target.iterdir() if path.is_symlink()] == ["door"]
    assert capsys.readouterr().err.count("is left out") == len(files) + len(links)


def test_the_reader_serves_nothing_outside_its_folder_and_goes_on_after_half_a_file(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/large").write_bytes(large := os.urandom(3 * 2**20))
    (tmp_path / "private").write_text("another job's")
    (tmp_path / "out/link").symlink_to("../private")
    os.mkfifo(tmp_path / "out/pipe")
    serve = f"import runpy, sys; runpy.run_path({reader_script.__file__!r})['serve']"
    program = f"{serve}(sys.argv[1], sys.stdin.buffer, sys.stdout.buffer)"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-I", "-S", "-c", program, tmp_path / "out"], **pipes) as reader:
        output = Output("out", Remote(reader.stdout, reader.stdin))
        assert len(next(output.chunks("large"))) < len(large)
        assert {name: file.link for name, file in output.files().items()} == {"large": None, "link": "../private"}
        for name in ("link", "../private", "pipe", "absent"):
            with pytest.raises(FileNotFoundError):
                output.read(name)
        assert output.read("large") == large
        chunks = output.chunks("large")
        next(chunks)
        reader.kill()
        with pytest.raises(Error, match="has broken off"):
            list(chunks)


def test_a_terminal_shows_a_progress_bar(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/model.pt").write_bytes(bytes(3 * 2**20))
    ours, theirs = pty.openpty()
    environment, shown = {**os.environ, "TERM": "xterm"}, b""
    with subprocess.Popen([*COMMAND, "download", "./out", "copy"], cwd=tmp_path, env=environment, stderr=theirs):
        os.close(theirs)
        with contextlib.suppress(OSError), os.fdopen(ours, "rb", buffering=0) as terminal:
            while part := terminal.read(4096):
                shown += part
    assert b"3.0/3.0 MiB" in shown


def test_a_place_that_cannot_be_read_gets_one_line(s3, ddpjob, monkeypatch):
    Path("out").mkdir()
    for arguments, words in [
        (["download", "s3://no-such-bucket/a"], "the bucket does not exist"),
        (["report", "s3://no-such-bucket/a"], "the bucket does not exist"),
        (["download", s3.new_uri()], "there is nothing in s3://bucket/"),
        (["report", "s3://bucket/empty"], "s3://bucket/empty has neither"),
        (["checkpoints", "s3://key:hidden@bucket/a"], "Give keys and endpoint as variables"),
        (["checkpoints", "./absent"], "is not a folder"),
        (["checkpoints", "absent"], "there is no kubeconfig"),
        (["download", "./out"], "is the output folder itself"),
        (["download", "./out", s3.new_uri()], "Name a folder"),
    ]:
        said = ddpjob(*arguments, code=1)
        assert (words in said, said.count("\n"), "hidden" in said) == (True, 1, False), said
    assert "there is no checkpoint in" in ddpjob("checkpoints", "out")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    assert "the server refuses" in ddpjob("checkpoints", "s3://bucket/a", code=1)


def test_a_fit_in_a_bucket_has_its_history_and_a_report_and_its_download_resumes(s3, ddpjob, tmp_path):
    def train(config):
        import torch

        import ddpjob

        run = ddpjob.init(seed=0)
        model, loader = run.prepare(torch.nn.Linear(1, 1), torch.utils.data.DataLoader(torch.ones(8, 1)))
        for x in run.steps(loader, config["steps"]):
            run.backward(model(x).mean())
            run.report(loss=0.25)

    uri = s3.new_uri()
    with LocalClient() as client:
        result = client.fit(train, {"steps": 3}, output_path=uri, quiet=True)
        assert [row["step"] for row in result.history] == [1, 2, 3]
        assert [f"{uri}/{each.path}" for each in client.checkpoints(result.job.name)] == [result.checkpoint]
    assert ddpjob("report", uri) == "report.html\n"
    assert "Succeeded" in Path("report.html").read_text()
    copy = pickle.loads(pickle.dumps(result)).download(tmp_path / "copy")
    with LocalClient() as client:
        resumed = client.fit(train, {"steps": 5}, output_path=copy, quiet=True)
    assert ([row["step"] for row in resumed.history], resumed.job.status.attempts[0].first_step) == ([1, 2, 3, 4, 5], 3)
