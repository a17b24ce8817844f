"""Starts the Hogwild processes, restarts one that dies, and adds up their progress."""

import multiprocessing
import os
import queue
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Generator
from dataclasses import dataclass
from multiprocessing import connection
from multiprocessing.process import BaseProcess
from typing import Any

import torch

from ddpjob.errors import Error, headline_of
from ddpjob.frontends.hogwild.limits import refuse_unless_possible
from ddpjob.frontends.hogwild.process import Process
from ddpjob.frontends.hogwild.seat import SaveRequest, Seat
from ddpjob.frontends.hogwild.seat_session import SeatSession
from ddpjob.frontends.loop import models
from ddpjob.frontends.loop.worker import Worker
from ddpjob.session.session import Session
from ddpjob.state.cursor import Cursor
from ddpjob.state.keys import Kind
from ddpjob.state.layout import as_bytes, as_tensor
from ddpjob.wire.messages import Reported

CRASHES_WITHOUT_PROGRESS = 3
_LOOK_SECONDS = 0.1

# What a process runs.
Work = Callable[[Seat, connection.Connection], None]


def supervise(
    worker: Worker,
    train: Callable[[Any, int], object],
    model: torch.nn.Module,
    count: int,
    on_fork: Callable[[Process], None],
) -> None:
    """Returns when all `count` processes are done. `on_fork` runs in each of them, before `train`."""
    session = worker.session
    refuse_unless_possible(session.group, worker.mode, train, model, count)
    bare = models.unwrap(model)
    if not any(bare is known for known in session.registry.objects.values()):
        worker.prepare_model(model, False, {})
    session.admit("Hogwild's processes race each other, so no two runs are the same", is_news=False)
    seats = Seats(count)
    session.track(Kind.HOGWILD, seats)
    threads = max(1, torch.get_num_threads() // count)

    def work(seat: Seat, supervisor: connection.Connection) -> None:
        torch.set_num_threads(threads)
        own = SeatSession(seat, Cursor(session.cursor.seed, count), supervisor, session.log)
        process = Process(own, seat.index, session.group)
        on_fork(process)
        process.run(lambda: train(model, seat.index))

    bare.zero_grad()  # or gradients would be shared too
    bare.share_memory()
    worker.loop.follow(Supervisor(seats, work, session).steps())


class ProcessDied(RuntimeError):
    pass


class Seats:
    """The processes' own states, as one part of the run's state."""

    def __init__(self, count: int) -> None:
        self.all = [Seat(index) for index in range(count)]

    def state_dict(self) -> dict[str, Any]:
        states = [seat.load() for seat in self.all]
        return {"processes": [as_tensor(state) if state else None for state in states]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if len(state["processes"]) != len(self.all):
            raise ValueError(f"it had {len(state['processes'])} processes and now has {len(self.all)}")
        for seat, tensor in zip(self.all, state["processes"], strict=True):
            if tensor is not None:
                seat.store(as_bytes(tensor))


@dataclass
class _Child:
    seat: Seat
    process: BaseProcess
    messages: connection.Connection
    last_words: str = ""
    furthest_step: int = 0
    crashes: int = 0


class Supervisor:
    def __init__(self, seats: Seats, work: Work, session: Session) -> None:
        self._seats, self._work, self._session = seats, work, session
        self._children: list[_Child] = []
        self._restarts = 0
        self._samples_before = session.counters.samples_done

    def steps(self) -> Generator[tuple[int, int, int], None, None]:
        """Until all are done: their finished steps together, the steps that they will come to, and the least epoch."""
        try:
            for seat in self._seats.all:
                self._children.append(_Child(seat, *self._start(seat)))
            while self._children:
                connection.wait([child.process.sentinel for child in self._children], _LOOK_SECONDS)
                for child in list(self._children):
                    self._look_at(child)
                all_counters, own = [seat.counters for seat in self._seats.all], self._session.counters
                own.samples_done = self._samples_before + sum(counters.samples_done for counters in all_counters)
                own.last_progress = max(each.last_progress for each in (own, *all_counters))
                own.busy_until = max(counters.busy_until for counters in all_counters)
                totals = [counters.total_steps for counters in all_counters]
                yield (
                    sum(counters.step for counters in all_counters),
                    sum(totals) * all(totals),
                    min(each.epoch for each in all_counters),
                )
        finally:
            for child in self._children:
                child.process.kill()
                child.process.join()

    def _start(self, seat: Seat) -> tuple[BaseProcess, connection.Connection]:
        ours, theirs = connection.Pipe(duplex=False)
        process = multiprocessing.get_context("fork").Process(target=self._become, args=(seat, theirs))
        # From a new thread, since OpenMP hangs in the fork of one that has used it.
        started: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()

        def start() -> None:
            try:
                process.start()
            except Exception as error:
                started.put(error)
            else:
                started.put(None)

        threading.Thread(target=start).start()
        if error := started.get():
            raise error
        theirs.close()
        return process, ours

    def _become(self, seat: Seat, supervisor: connection.Connection) -> None:
        threading.Thread(target=_end_with, args=(os.getppid(),), daemon=True).start()
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the supervisor ends us
        try:
            self._work(seat, supervisor)
        except Error as error:
            supervisor.send(Error(str(error)))
            sys.exit(1)
        except Exception as error:
            supervisor.send(ProcessDied(f"{headline_of(error)}\n{traceback.format_exc()}"))
            sys.exit(1)

    def _look_at(self, child: _Child) -> None:
        code = child.process.exitcode  # read first, so that its last messages are not missed
        try:
            while child.messages.poll():
                self._hear(child, child.messages.recv())
        except (EOFError, OSError):
            pass
        if code is None:
            return
        child.messages.close()
        if code == 0:
            self._children.remove(child)
            return
        step, index = child.seat.counters.passed_step, child.seat.index
        child.crashes = 1 if step > child.furthest_step else child.crashes + 1
        child.furthest_step = max(child.furthest_step, step)
        how = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
        if child.crashes >= CRASHES_WITHOUT_PROGRESS:
            cause = child.last_words or f"it {how}"
            raise ProcessDied(f"Hogwild process {index} died {child.crashes} times in a row: {cause}")
        self._restarts += 1
        self._session.report({"hogwild_restarts": self._restarts})
        self._session.log.warning(
            "Hogwild process %d %s at its step %d, and is restarted\n%s", index, how, step, child.last_words
        )
        (child.process, child.messages), child.last_words = self._start(child.seat), ""

    def _hear(self, child: _Child, message: Reported | SaveRequest | ProcessDied | Error) -> None:
        match message:
            case Reported(values):
                self._session.report(values)
            case SaveRequest(name):
                self._session.save(name, is_in_loop=True)
            case ProcessDied():
                child.last_words = str(message)
            case Error():
                raise Error(f"Hogwild process {child.seat.index}: {message}")


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)
