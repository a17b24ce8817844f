import contextlib
import re

import pytest

from support.cluster import command, helm_upgrade, kubectl
from support.tutorials import Reader, blocks_of

pytestmark = pytest.mark.timeout(900)


@pytest.fixture
def reader(tmp_path):
    with contextlib.closing(Reader(tmp_path)) as reader:
        yield reader
    kubectl("delete", "--ignore-not-found", "namespace/s3", "secret/bucket-keys")


def test_the_script_of_the_first_tutorial_loses_a_pod_and_ends_in_the_same_checksum(reader):
    for block in blocks_of("laptop.md"):
        if block.action in ("save as", "apply to"):
            reader.write(block)
    checksums = re.findall(r"checksum (\w+)", reader.follow("cluster.md"))
    assert (len(checksums), len(set(checksums))) == (2, 1)


@pytest.mark.soak
def test_two_teams_share_the_cluster_as_the_page_shows(reader):
    command("make", "bucket")
    try:
        printed = reader.follow("teams.md")
    finally:
        helm_upgrade()
        kubectl("delete", "--ignore-not-found", "namespace/vision", "namespace/speech")
    assert "exceeded quota" in printed
