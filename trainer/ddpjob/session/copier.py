"""Copies the tensors of a snapshot into shared memory, and holds training up as briefly as the machine allows.

Most of a state is trained weights and optimizer state. We call those tensors steady: only an optimizer's step changes
them, and they are equal on all ranks. So the ranks of a node can each copy a portion of them. On a GPU they do so
during the next forward and backward pass, and only the optimizer waits for them.
"""

import functools
import logging
import threading
import time
import zlib
from collections.abc import Callable, Sequence

import torch
from torch.utils.hooks import RemovableHandle

from ddpjob.session.group import Group
from ddpjob.snapshots.board import MAX_PORTIONS, Board, Order
from ddpjob.snapshots.slots import Slot
from ddpjob.state import layout, replica_digests
from ddpjob.state.background import Task, before_optimizer_steps
from ddpjob.state.slot_memory import SlotMemory
from ddpjob.state.slot_writer import SlotWriter, Target

# Less than this is copied in about the time that the ranks would need to agree.
MIN_BYTES = 2**23
# A CPU's cores are busy with the step, so there a copy beside it would cost more than one between two steps.
BESIDE_ON = ("cuda",)
# A rank would spend this time in its next all-reduce anyway, waiting for the rank that takes the snapshot.
ORDER_SECONDS = 0.25

Action = Callable[[], None]
Pairs = Sequence[tuple[torch.Tensor, torch.Tensor] | None]


class Copier:
    def __init__(
        self, group: Group, board: Board | None, steady: Callable[[], list[torch.Tensor]], log: logging.Logger
    ) -> None:
        # Is told how long an optimizer has waited for a copy.
        self.on_wait: Callable[[float], None] = lambda _: None
        self._group = group
        self._portions = min(group.local_size, MAX_PORTIONS)
        self._board = board if self._portions > 1 else None
        self._steady = steady
        self._log = log
        self._may_go_beside = group.device.type in BESIDE_ON
        self._task: Task | None = None
        self._copied = threading.Event()
        self._copied.set()
        self._hook: RemovableHandle | None = None

    @property
    def is_busy(self) -> bool:
        return self._task is not None and self._task.is_running

    def settle(self) -> None:
        """Waits for the copy that runs beside the training."""
        task, self._task = self._task, None
        if task is not None:
            task.wait()

    def close(self) -> None:
        if self._hook is not None:
            self._hook.remove()
        self.settle()

    def fill(
        self, slots: SlotWriter, slot: Slot, targets: list[Target], ticket: bytes | None, is_routine: bool
    ) -> Callable[[Action], None]:
        """Returns a function that runs an action once the slot is known to be right, and else drops it.

        With a `ticket`, the node's other ranks are asked to `help`.
        """
        board, is_beside = ticket and self._board, is_routine and self._may_go_beside
        steady = self._large_steady() if board or is_beside else []
        by_tensor = {id(each.tensor): each for each in targets}
        chosen = [by_tensor.pop(id(each), None) for each in steady]
        taken = {id(each) for each in chosen}
        pairs = [each and (each.view, each.tensor) for each in chosen]
        if board and ticket and steady:
            offsets = [each and each.offset for each in chosen]
            board.post(ticket, Order(slots.slots.index(slot), slots.memory.size, _digest(steady), offsets, is_beside))
        slots.memory.transfer((each.view, each.tensor) for each in targets if id(each) not in taken)
        if not steady:
            return lambda action: action()
        copy = functools.partial(self._copy, slots.memory, pairs, ticket, range(self._portions), self._queued_so_far())
        if is_beside:
            return self._copy_and_check(copy, [pair for pair in pairs if pair])
        copy()
        return lambda action: action()

    def end_order(self, ticket: bytes) -> None:
        """After `fill` or in its place, so that no rank waits for an order that will not come."""
        if self._board is not None and not self._board.is_for(ticket):
            self._board.post(ticket, None)

    def help(self, slots: SlotWriter, ticket: bytes) -> None:
        """Copies this rank's portion of the snapshot that its node's first rank takes at this safe point."""
        self.settle()
        if self._board is None or self._group.local_rank >= self._portions or not (steady := self._large_steady()):
            return
        order = self._board.order_for(ticket, ORDER_SECONDS)
        if order is None or order.digest != _digest(steady):
            return
        if order.slot_bytes > slots.memory.size:
            slots.memory.grow(order.slot_bytes, beside=True)
        if slots.memory.is_growing:
            return
        memory = slots.memory.of(slots.slots[order.slot])
        with torch.inference_mode(False):
            pairs = [
                None if offset is None else (layout.Entry(each.dtype, tuple(each.shape), offset).view(memory), each)
                for offset, each in zip(order.offsets, steady, strict=True)
            ]
        portions = [self._group.local_rank]
        copy = functools.partial(self._copy, slots.memory, pairs, ticket, portions, self._queued_so_far())
        if order.is_beside:
            self._start(copy, lambda: None)
        else:
            copy()

    def _large_steady(self) -> list[torch.Tensor]:
        steady = self._steady()
        return steady if sum(each.nbytes for each in steady) >= MIN_BYTES else []

    def _queued_so_far(self) -> torch.cuda.Event | None:
        device = self._group.device
        return torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None

    def _copy(
        self,
        memory: SlotMemory,
        pairs: Pairs,
        ticket: bytes | None,
        portions: Sequence[int],
        after: torch.cuda.Event | None,
    ) -> None:
        if self._board is None or ticket is None:
            memory.transfer(filter(None, pairs), after)
            return
        divided = _divide(pairs, self._portions)
        for portion in portions:
            self._board.do(ticket, portion, lambda index: memory.transfer(divided[index], after))

    def _copy_and_check(self, copy: Action, pairs: list[tuple[torch.Tensor, torch.Tensor]]) -> Callable[[Action], None]:
        """A script may edit weights outside its optimizer's step. So every byte of the copy is checked afterwards."""
        expected, is_right = replica_digests.digest_of([tensor for _, tensor in pairs]), threading.Event()

        def check() -> None:
            if replica_digests.digest_of([view for view, _ in pairs]) == expected:
                is_right.set()
                return
            self._may_go_beside = False
            self._log.info("the script changes weights outside its optimizer's step, so steps now wait for snapshots")

        task = self._start(copy, check)
        return lambda action: task.then(lambda: action() if is_right.is_set() else None)

    def _start(self, copy: Action, check: Action) -> Task:
        def work() -> None:
            try:
                copy()
            finally:
                self._copied.set()
            check()

        self._hook = self._hook or before_optimizer_steps(self._wait_until_copied)
        self._copied.clear()
        self._task = Task("ddpjob-copy", work, self._group.device)
        return self._task

    def _wait_until_copied(self) -> None:
        if self._copied.is_set():
            return
        if self._group.device.type == "cuda":  # the host is ahead, and finishing the backward pass is no stall
            torch.cuda.current_stream(self._group.device).synchronize()
        started = time.perf_counter()
        self._copied.wait()
        self.on_wait(time.perf_counter() - started)


def _digest(tensors: Sequence[torch.Tensor]) -> int:
    return zlib.crc32(repr([(each.dtype, each.shape) for each in tensors]).encode())


def _divide(pairs: Pairs, count: int) -> list[list[tuple[torch.Tensor, torch.Tensor]]]:
    """Into portions of about equal size. Every rank comes to the same ones."""
    portions: list[list[tuple[torch.Tensor, torch.Tensor]]] = [[] for _ in range(count)]
    sizes = [0] * count
    for pair in sorted(filter(None, pairs), key=lambda pair: -pair[1].nbytes):
        smallest = sizes.index(min(sizes))
        portions[smallest].append(pair)
        sizes[smallest] += pair[1].nbytes
    return portions
