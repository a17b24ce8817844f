import contextlib
import re

import pytest

from support.cluster import command, helm_upgrade, kubectl
from support.tutorials import Reader, blocks_of

pytestmark = pytest.mark.timeout(900)
MADE = ("namespace/s3", "namespace/vision", "namespace/speech", "secret/bucket-keys")


@pytest.fixture
def reader(tmp_path):
    in_use = kubectl("get", "--ignore-not-found", "-o", "name", *MADE)
    assert not in_use, f"these would be deleted, so remove them first or run `make cluster-down`:\n{in_use}"
    with contextlib.closing(Reader(tmp_path)) as reader:
        yield reader
    kubectl("delete", "--ignore-not-found", *MADE)


def test_the_script_of_the_first_tutorial_loses_a_pod_and_ends_in_the_same_checksum(reader):
    reader.work.mkdir()
    for block in blocks_of("laptop.md"):
        if block.action in ("save as", "apply to"):
            reader.write(block)
    printed = reader.follow("cluster.md")
    checksums = re.findall(r"checksum (\w+)", printed)
    assert (len(checksums), len(set(checksums))) == (2, 1)
    assert re.search(r"Restarts +0 of 5", printed)
    assert re.search(r"(?s) 0 to ([1-9]\d*) +PodLost.* \1 to 80 +Succeeded", printed)


@pytest.mark.soak
def test_two_teams_share_the_cluster_as_the_page_shows(reader):
    command("make", "bucket")
    try:
        printed = reader.follow("teams.md")
    finally:
        helm_upgrade()
    assert re.search(r"second +Pending +0/1 ", printed)
    assert re.search(r"(?s)first +Suspended +0/1 .*second +Running +1/1 ", printed)
