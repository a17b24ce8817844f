"""Two nodes' folders and one bucket."""

import os

import pytest

from ddpjob.storage.buckets.client import PART_BYTES, Bucket, path_in
from ddpjob.storage.buckets.mirror import Mirror


class Node:
    def __init__(self, folder, uri):
        folder.mkdir()
        self.folder, self.warnings = folder, []
        self.mirror = Mirror(Bucket(uri), folder, self.warnings.append)

    def write(self, name, text):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_text(text)

    def push(self):
        self.mirror.push(is_urgent=True)

    def pull(self):
        self.mirror.pull()
        files = (path for path in self.folder.rglob("*") if path.is_file())
        return {str(path.relative_to(self.folder)): path.read_text() for path in files}


@pytest.fixture
def nodes(s3, tmp_path):
    uri = s3.new_uri()
    return Node(tmp_path / "first", uri), Node(tmp_path / "second", uri)


def test_files_arrive_with_their_names_bytes_and_times(nodes):
    first, second = nodes
    names = ["a b/ü 名.pt", "acc=0.9%.ckpt", "[x]#1?.pt", "50%25+~", ".hidden", "checkpoints/last.ckpt"]
    files = {name: name for name in names} | {"empty": "", "large": "x" * (2 * PART_BYTES + 1)}
    for name, text in files.items():
        first.write(name, text)
    first.push()
    assert second.pull() == files
    assert all((first.folder / name).stat().st_mtime_ns == (second.folder / name).stat().st_mtime_ns for name in files)
    assert first.warnings == []


def test_changes_and_deletions_follow_and_never_undo_a_nodes_own_change(nodes):
    first, second = nodes
    for name in ("changed", "old/deleted", "both"):
        first.write(name, "1")
    first.push()
    second.pull()
    for name in ("changed", "both"):
        first.write(name, "22")
    (first.folder / "old/deleted").unlink()
    second.push()
    first.push()
    second.write("both", "333")
    assert second.pull() == {"changed": "22", "both": "333"}
    assert not (second.folder / "old").exists()


@pytest.mark.parametrize("result", ["old", "new"])
def test_a_late_deletion_of_the_old_file_does_not_cost_another_nodes_new_one(nodes, result):
    first, second = nodes
    first.write("result", "old")
    first.push()
    for node in nodes:
        node.pull()
        (node.folder / "result").unlink()
    first.write("result", result)
    first.push()
    second.push()
    if result == "old":  # the same bytes have the same version
        first.mirror.notice_losses()
        first.push()
    assert second.pull() == {"result": result}


def test_an_old_file_stays_while_its_successor_is_being_written(nodes):
    first, second = nodes
    first.write("1.pt", "whole")
    first.push()
    with (first.folder / "2.pt").open("w"):
        (first.folder / "1.pt").unlink()
        first.push()
        assert second.pull() == {"1.pt": "whole"}


def test_a_file_may_become_a_folder(nodes):
    first, second = nodes
    first.write("model", "1")
    first.push()
    second.pull()
    (first.folder / "model").unlink()
    first.write("model/weights", "2")
    first.push()
    assert second.pull() == {"model/weights": "2"}


def test_a_node_neither_sends_nor_keeps_its_own_version_of_rank_0s_file(nodes):
    first, second = nodes
    first.write("train.log", "rank 0")
    first.push()
    second.write("train.log", "rank 1")
    second.mirror.push(is_urgent=True, left_out=["train.log"])
    second.mirror.pull(foreign=["train.log"])
    assert second.pull() == first.pull() == {"train.log": "rank 0"}


def test_a_file_that_is_being_written_does_not_replace_the_whole_one_but_a_log_does(nodes):
    first, second = nodes
    first.write("model.pt", "whole")
    first.push()
    with (first.folder / "model.pt").open("w", buffering=1) as model, (first.folder / "a.log").open("w", 1) as log:
        model.write("half\n")
        log.write("line\n")
        first.push()
        assert second.pull() == {"model.pt": "whole", "a.log": "line\n"}
    first.push()
    assert second.pull()["model.pt"] == "half\n"


def test_a_link_to_a_file_becomes_a_copy_and_what_cannot_be_kept_is_named_once(nodes):
    first, second = nodes
    first.write("epoch-1/model.pt", "weights")
    (first.folder / "last.pt").symlink_to("epoch-1/model.pt")
    (first.folder / "latest").symlink_to("epoch-1")
    first.write("new\nline", "")
    os.mkfifo(first.folder / "pipe")
    for _ in range(2):
        first.push()
    assert second.pull() == {"epoch-1/model.pt": "weights", "last.pt": "weights"}
    assert sorted(warning.split()[0] for warning in first.warnings) == ["'new\\nline'", "latest"]


@pytest.mark.parametrize("name", ["../x", "/etc/x", "a/../../x", "a//b", "", "link/x"])
def test_no_name_leads_out_of_a_folder(tmp_path, name):
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder/link").symlink_to(tmp_path)
    assert path_in(tmp_path / "folder", name) is None
