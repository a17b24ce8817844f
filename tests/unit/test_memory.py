import os
from pathlib import Path

from ddpjob.snapshots.slots import Slot


def test_a_slot_is_in_memory_on_a_python_without_memfd_create(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    slot = Slot.create()
    assert Path(f"/proc/self/fd/{slot.file}").readlink().name.startswith("memfd:ddpjob-snapshot")
    assert not os.get_inheritable(slot.file)
