"""Copies each rank's sharded snapshot to another node's agent over TCP, so that it survives the loss of its own node.

A resuming rank can also read byte ranges of any snapshot that an agent holds. An agent listens only once its workers
have sharded state. A caller must show the token of the current attempt. The agent gives that token only to its own
workers, which pass it to the other ranks through their process group.
"""

import contextlib
import hmac
import secrets
import socket
import socketserver
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from ddpjob.snapshots.slots import HEADER_BYTES, Label, Slot, State
from ddpjob.storage.manifest import CHUNK_BYTES
from ddpjob.wire.channel import Channel, Message
from ddpjob.wire.messages import Done, NodeDoor

_TOKEN_BYTES = 32
# A peer that moves no byte for this long is given up.
_SILENCE_SECONDS = 10.0


@dataclass(frozen=True)
class TakeCopy(Message):
    """The slot's bytes follow the answer."""

    local_rank: int
    index: int
    label: str


@dataclass(frozen=True)
class ReadRange(Message):
    """Answered with the bytes, and then with Done if the slot was not overwritten meanwhile."""

    set_id: str
    rank: int
    offset: int
    size: int


@dataclass(frozen=True)
class Declined(Message):
    # None where the next try may succeed.
    reason: str | None = None


def connect(door: NodeDoor) -> Channel:
    link = socket.create_connection((door.host, door.port), _SILENCE_SECONDS)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    link.sendall(door.token.encode())
    return Channel(link)


def read_range(channel: Channel, request: ReadRange, buffer: memoryview) -> None:
    channel.send(request)
    _receive_into(channel, buffer)
    channel.receive()


def holds(slot: Slot, set_id: str, rank: int) -> bool:
    share = slot.label.stamp.share if slot.state is State.WHOLE else None
    return share is not None and (share.set_id, share.rank) == (set_id, rank)


class CopyServer(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 256

    def __init__(self, host: str, own: Callable[[], list[Slot]]) -> None:
        """`own` gives the slots of this node's ranks."""
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, 0), socketserver.BaseRequestHandler)
        # By the sender's local rank and the index of its slot.
        self.copies: dict[tuple[int, int], Slot] = {}
        self._host, self._own = host, own
        self._writing: set[Slot] = set()
        self._lock = threading.Lock()
        self.renew_token()
        threading.Thread(target=self.serve_forever, name="ddpjob-copies", daemon=True).start()

    def renew_token(self) -> None:
        """Copies that are still on their way with the old one are dropped."""
        with self._lock:
            self.door = NodeDoor(self._host, self.server_address[1], secrets.token_hex(_TOKEN_BYTES // 2))

    def finish_request(self, request: object, client_address: object) -> None:
        assert isinstance(request, socket.socket)
        with contextlib.suppress(OSError, EOFError, ValueError, KeyError, TypeError):
            request.settimeout(_SILENCE_SECONDS)
            request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            channel, token, door = Channel(request), bytearray(_TOKEN_BYTES), self.door
            _receive_into(channel, memoryview(token))
            while hmac.compare_digest(token, door.token.encode()):
                request.settimeout(None)  # a rank reads again when its script has reached the loop
                message = channel.receive()[0]
                request.settimeout(_SILENCE_SECONDS)
                if isinstance(message, TakeCopy):
                    self._take(channel, message, door)
                elif isinstance(message, ReadRange):
                    self._give(channel, message)

    def _take(self, channel: Channel, offer: TakeCopy, door: NodeDoor) -> None:
        label = Label.parse(offer.label.encode())
        with self._claim(offer, door) as slot:
            if slot is None:
                channel.send(Declined())
                return
            try:
                slot.reserve(label.end)
            except OSError as error:
                channel.send(Declined(error.strerror))
                return
            channel.send(Done())
            buffer = memoryview(bytearray(CHUNK_BYTES))
            for offset in range(HEADER_BYTES, label.end, CHUNK_BYTES):
                _receive_into(channel, chunk := buffer[: label.end - offset])
                slot.write(chunk, offset)
            with self._lock:
                if door == self.door:
                    slot.publish(label, State.WHOLE, commit_step=False)
        channel.send(Done())

    @contextlib.contextmanager
    def _claim(self, offer: TakeCopy, door: NodeDoor) -> Iterator[Slot | None]:
        with self._lock:
            if (slot := self.copies.get(key := (offer.local_rank, offer.index))) is None:
                self.copies = {**self.copies, key: (slot := Slot.create())}  # other threads iterate over it
            if is_free := door == self.door and not slot.pinned and slot not in self._writing:
                slot.clear()
                self._writing.add(slot)
        try:
            yield slot if is_free else None
        finally:
            if is_free:
                self._writing.discard(slot)

    def _give(self, channel: Channel, request: ReadRange) -> None:
        slots = (slot for slot in (*self._own(), *self.copies.values()) if holds(slot, request.set_id, request.rank))
        if (slot := next(slots, None)) is None:
            raise EOFError
        _send_range(channel, slot, request.offset, request.size)
        if not holds(slot, request.set_id, request.rank):
            raise EOFError
        channel.send(Done())


class CopySender:
    """Sends the slots that their worker has pinned for that. A copy that fails is not repeated: the next is newer."""

    def __init__(self, pairs: Callable[[], dict[int, Sequence[Slot]]], warn: Callable[[str], None]) -> None:
        """`pairs` gives each local rank's slots."""
        self._pairs, self._warn = pairs, warn
        self._peer: NodeDoor | None = None
        self._channel: Channel | None = None
        self._problem: str | None = None
        self._work = threading.Event()
        threading.Thread(target=self._serve, name="ddpjob-copy-sender", daemon=True).start()

    def turn_to(self, peer: NodeDoor | None) -> None:
        self._peer = peer
        if (channel := self._channel) is not None:  # the last peer may be gone without a word
            with contextlib.suppress(OSError):
                channel.socket.shutdown(socket.SHUT_RDWR)
        self.wake()

    def wake(self) -> None:
        self._work.set()

    def _serve(self) -> None:
        while self._work.wait():
            self._work.clear()
            for local_rank, pair in self._pairs().items():
                for index, slot in enumerate(pair):
                    if slot.pinned_for_copy:
                        if (peer := self._peer) is not None:
                            self._try(peer, TakeCopy(local_rank, index, slot.label.as_bytes().decode()), slot)
                        slot.pin_for_copy(False)

    def _try(self, peer: NodeDoor, offer: TakeCopy, slot: Slot) -> None:
        problem = None
        try:
            self._channel = channel = connect(peer)
            with contextlib.closing(channel):
                channel.send(offer)
                if isinstance(answer := channel.receive()[0], Declined):
                    problem = answer.reason
                else:
                    _send_range(channel, slot, HEADER_BYTES, slot.label.end - HEADER_BYTES)
                    channel.receive()
        except (OSError, EOFError) as error:
            # One failure usually means that the peer is lost, which the job reports by itself.
            problem = getattr(error, "strerror", None) or "it does not answer"
            if self._problem is None:
                self._problem = ""
                return
        if problem and problem != self._problem and peer == self._peer:
            self._warn(f"{peer.host} takes no copy of the snapshots ({problem}), so a lost node goes back to a commit")
        self._problem = problem


def _send_range(channel: Channel, slot: Slot, offset: int, size: int) -> None:
    with open(slot.file, "rb", buffering=0, closefd=False) as file:
        if size and channel.socket.sendfile(file, offset, size) < size:
            raise EOFError


def _receive_into(channel: Channel, buffer: memoryview) -> None:
    done = 0
    while done < len(buffer):
        if not (count := channel.socket.recv_into(buffer[done:])):
            raise EOFError("the other node has closed the connection")
        done += count
