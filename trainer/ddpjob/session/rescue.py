"""Takes a snapshot after a fault, in a worker that has survived it, so that no finished step is repeated.

Before an agent kills its workers, it asks one of them to copy the replicated state as of its last mark (see
`marking.py`). A thread does that, since the worker itself may be stuck in a collective. The next attempt completes the
snapshot with each rank's own state, which it takes from the marks.

This works only on CPUs. Under NCCL the host runs ahead of the device, so it cannot know which step the weights belong
to.
"""

import contextlib
import dataclasses
import logging
import socket
import threading
from collections.abc import Callable

import torch

from ddpjob.session.group import Group
from ddpjob.session.keeper import Keeper
from ddpjob.session.marking import Marking
from ddpjob.session.replicas import Owner
from ddpjob.session.writer import Writer
from ddpjob.snapshots import marks
from ddpjob.snapshots.slots import Slot, State
from ddpjob.state import rank_part
from ddpjob.state.capture import capture
from ddpjob.state.mark import Mark
from ddpjob.state.slot_writer import NoRoom
from ddpjob.storage.manifest import rank_file

# In a rescued slot, the name of the session whose marks complete it.
_SESSION_FILE = "session"


class Rescuer:
    def __init__(
        self, session: Owner, name: bytes, marking: Marking, writer: Writer, may_save: Callable[[], bool]
    ) -> None:
        assert writer.keeper.bell is not None
        self._session, self._name, self._marking, self._writer = session, name, marking, writer
        self._may_save = may_save
        self._bell = writer.keeper.bell
        self._thread = threading.Thread(target=self._serve, name="ddpjob-rescue", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Finishes a rescue that the agent has asked for."""
        with contextlib.suppress(OSError):
            self._bell.shutdown(socket.SHUT_RD)
        self._thread.join()

    def _serve(self) -> None:
        with contextlib.suppress(OSError):
            try:
                self._bell.send(b"\1")  # from here on the agent may ask
                if self._bell.recv(1) and self._may_save():
                    with torch.no_grad(), contextlib.suppress(NoRoom):
                        self._marking.with_mark(self._save)
                    self._bell.send(b"\1")
            finally:
                self._bell.shutdown(socket.SHUT_WR)

    def _save(self, mark: Mark) -> None:
        if not mark.holds():
            return
        frozen = {key: part for key, part in self._session.frozen_parts.items() if part.file is not None}
        with self._writer.turn:
            for part in frozen.values():
                part.look(thorough=False)
            states, extras = mark.states()
            captured = capture(mark.cursor, mark.objects, "", self._session.call, frozen, 0.0, extras, states)
            self._writer.rescue(captured, mark.cursor.step, {_SESSION_FILE: self._name}, mark.holds)


def complete(group: Group, keeper: Keeper, log: logging.Logger) -> bool:
    """Makes a rescued snapshot whole, if every rank's mark is there. Returns whether it has. Collective."""
    if keeper.marks is None:
        return False
    speaks = group.local_rank == 0
    slots = {_origin_of(slot): slot for slot in keeper.slots if speaks and slot.state is State.RESCUED}
    nodes = group.exchange((list(slots), keeper.marks.headings() if speaks else []))
    if not (rescued := [origin for origins, _ in nodes for origin in origins]):
        return False
    headings = [heading for _, each in nodes for heading in each]
    usable = (origin for origin in rescued if marks.is_complete(headings, *origin))
    if chosen := max(usable, key=lambda origin: origin[1], default=None):
        by_node = group.exchange(keeper.marks.parts(*chosen) if speaks else {})
        if slot := slots.pop(chosen, None):
            _add_parts(slot, {rank: part for each in by_node for rank, part in each.items()})
        if group.is_main:
            log.info("a surviving worker has rescued step %d", chosen[1])
    for slot in slots.values():
        slot.clear()
    group.exchange(None)  # the other ranks look at the slots next
    return chosen is not None


def _origin_of(slot: Slot) -> tuple[bytes, int]:
    return b"".join(slot.contents()[_SESSION_FILE]), slot.label.stamp.step


def _add_parts(slot: Slot, parts: dict[int, bytes]) -> None:
    label = slot.label
    slot.clear()
    files = {name: span for name, span in label.files.items() if name != _SESSION_FILE}
    more = (
        {rank_file(rank): rank_part.pack_sketch(parts[rank]) for rank in sorted(parts)} if all(parts.values()) else {}
    )
    slot.publish(dataclasses.replace(label, files=slot.append(files, more)), State.WHOLE, commit_step=False)
