"""Holds a node's snapshots of sharded state, as under FSDP, where each rank has a part that no other rank has.

Each rank gets two slots (pieces of the agent's memory) of its own. The agent also keeps copies of another node's slots,
so that the snapshot stays complete when that node is lost.
"""

from collections.abc import Sequence

from ddpjob.agent.output import say
from ddpjob.snapshots.committer import Committer
from ddpjob.snapshots.copies import CopySender, CopyServer, holds
from ddpjob.snapshots.slots import Slot, State
from ddpjob.wire.messages import HeldShare, NodeDoor, ShardsOpened


class ShardService:
    """It has no thread and no port until a worker asks for slots."""

    def __init__(self, address: str, committer: Committer) -> None:
        self._address, self._committer = address, committer
        # By local rank.
        self._pairs: dict[int, Sequence[Slot]] = {}
        self._server: CopyServer | None = None
        self._sender: CopySender | None = None
        self._attempt = 0

    @property
    def door(self) -> NodeDoor | None:
        return None if self._server is None else self._server.door

    def begin_attempt(self, number: int) -> None:
        if self._server is not None and number != self._attempt:
            self._server.renew_token()
            self.send_to(None)
        self._attempt = number

    def held(self) -> tuple[HeldShare, ...]:
        places = [(index, slot, False) for pair in self._pairs.values() for index, slot in enumerate(pair)]
        places += [(index, slot, True) for (_, index), slot in self._copies().items()]
        return tuple(
            HeldShare(slot.label.as_bytes().decode(), index, is_copy)
            for index, slot, is_copy in places
            if slot.state is State.WHOLE
        )

    def open(self, local_rank: int) -> tuple[ShardsOpened, list[int]]:
        if self._server is None:
            self._server = CopyServer(self._address, self._own)
            self._sender = CopySender(lambda: self._pairs, say)
        if local_rank not in self._pairs:
            self._pairs = {**self._pairs, local_rank: (Slot.create(), Slot.create())}  # other threads iterate over it
            self._committer.slots = [*self._committer.slots, *self._pairs[local_rank]]
        copy_bytes = sum(slot.size for slot in self._copies().values())
        return ShardsOpened(self._server.door, copy_bytes), [slot.file for slot in self._pairs[local_rank]]

    def send_to(self, peer: NodeDoor | None) -> None:
        if self._sender is not None:
            self._sender.turn_to(peer)

    def wake(self) -> None:
        if self._sender is not None:
            self._sender.wake()

    def commit(self, set_id: str, ranks: Sequence[int]) -> None:
        """Also from a copy, for a node that is lost."""
        self._committer.copies = list(self._copies().values())
        for rank in ranks:
            slot = next((each for each in (*self._own(), *self._committer.copies) if holds(each, set_id, rank)), None)
            if slot is not None and slot.label.stamp.share not in self._committer.volume.written_shares:
                slot.pin_for_step(True)
        self._committer.wake()

    def commit_all(self, attempt: int) -> None:
        """A restarted script is about to go through its earlier runs, for which the slots are cleared."""
        if attempt != self._attempt:
            shares = (
                slot.label.stamp.share for slot in (*self._own(), *self._copies().values()) if slot.state is State.WHOLE
            )
            for share in filter(None, shares):
                self.commit(share.set_id, [share.rank])

    def forget_copies(self) -> None:
        if self._server is not None:
            self._server.renew_token()
        for slot in self._copies().values():
            slot.clear()

    def _own(self) -> list[Slot]:
        return [slot for pair in self._pairs.values() for slot in pair]

    def _copies(self) -> dict[tuple[int, int], Slot]:
        return self._server.copies if self._server else {}
