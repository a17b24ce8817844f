import dataclasses

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ddpjob.snapshots import copies
from ddpjob.snapshots.ring import Site, keepers_of
from ddpjob.snapshots.slots import HEADER_BYTES, Label, Slot, State
from ddpjob.storage.stamps import Share, Stamp
from support.waiting import wait_for

DATA = bytes(range(256)) * 9000


@given(
    st.lists(st.builds(Site, st.sampled_from(["", "a", "b", "c"]), st.sampled_from("wxyz")), min_size=2, max_size=12)
)
def test_each_node_keeps_one_others_copies_and_as_few_as_can_be_share_a_zone(sites):
    keepers = keepers_of(sites)
    assert sorted(keepers) == list(range(len(sites)))
    assert all(keeper != node for node, keeper in enumerate(keepers))
    groups = [site.zone for site in sites] if len({site.zone for site in sites}) > 1 else sites
    together = sum(groups[keeper] == groups[node] for node, keeper in enumerate(keepers))
    assert together == max(0, 2 * max(map(groups.count, groups)) - len(sites))


@pytest.fixture
def server():
    with copies.CopyServer("127.0.0.1", list) as server:
        yield server
        server.shutdown()


def send(door, warnings):
    slot = Slot.create()
    slot.write(DATA, HEADER_BYTES)
    slot.publish(Label(Stamp(3, 1, 0.0, Share("set", 1, 2)), {"file": (HEADER_BYTES, len(DATA))}), State.WHOLE, False)
    sender = copies.CopySender(lambda: {0: [slot]}, warnings.append)
    sender.turn_to(door)
    for _ in range(2):
        slot.pin_for_copy(True)
        sender.wake()
        wait_for(lambda: not slot.pinned_for_copy, "the copy")


def read(door, set_id="set"):
    buffer = memoryview(bytearray(2**21))
    copies.read_range(copies.connect(door), copies.ReadRange(set_id, 1, HEADER_BYTES + 5, len(buffer)), buffer)
    return bytes(buffer)


def test_a_copy_is_kept_and_read_in_ranges_of_its_own_set_only(server):
    send(server.door, warnings := [])
    assert (read(server.door), warnings) == (DATA[5 : 5 + 2**21], [])
    with pytest.raises(EOFError):
        read(server.door, "another set")


def test_without_this_attempts_token_nothing_is_read_or_written(server):
    old = server.door
    server.renew_token()
    send(old, warnings := [])
    assert (server.copies, len(warnings)) == ({}, 1)
    send(server.door, [])
    for door in (old, dataclasses.replace(old, token="0" * len(old.token))):
        with pytest.raises((EOFError, ConnectionError)):
            read(door)
    assert read(server.door)
