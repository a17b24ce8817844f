"""The warm process: a child of the agent that has imported torch, and forks torchrun and the workers on request.

Most of a cold restart is spent on imports, and a fork skips them. A fork must be as good as a new interpreter, so this
process starts no thread, touches no GPU and runs no user code. The script's imports are left to `standby/`.
Everything that a job starts descends from this process, so it also reaps and kills them, even if its agent was killed.
"""

import contextlib
import importlib
import os
import select
import shutil
import signal
import socket
import sys
import time
from collections.abc import Collection
from pathlib import Path
from typing import NoReturn

from ddpjob.agent.setup import requirements
from ddpjob.agent.spawn import imports, processes, script
from ddpjob.agent.spawn.orders import Address, Exited, Fork, Kill, Killed, Killing, Ready
from ddpjob.agent.spawn.standby import process as standby
from ddpjob.agent.spawn.standby.pool import Order, Standbys
from ddpjob.agent.spawn.standby.record import Record
from ddpjob.errors import Error
from ddpjob.linux.names import without_dns
from ddpjob.wire.channel import Channel

# What each attempt would import again. An optimizer's first use imports dynamo.
_FOR_WORKERS = (
    "torch._dynamo",
    "torch.distributed.run",
    "ddpjob.frontends.run",
    "ddpjob.frontends.guard.api",
    "ddpjob.frontends.observer",
)
# A node is ready once its standby is. It waits this long at most, since an import may never end.
_STANDBY_SECONDS = 30.0
# How often the standbys' room in memory is checked.
_LOOK_SECONDS = 1.0


def main() -> None:
    channel = Channel(socket.socket(fileno=int(sys.argv[1])))
    scratch_dir, needs, requirements_file, lock, output_dir, *program = sys.argv[2:]
    processes.set_name("ddpjob-warm")
    processes.adopt_orphans()
    try:
        problem = _install(Path(scratch_dir), requirements_file, lock) if requirements_file else None
        problem = problem or (_import_torch() if needs == "torch" else None)
        order = _serve(channel, Standbys(channel, [] if problem else program), Ready(problem))
    except (EOFError, ConnectionError):
        processes.end_descendants(seconds=60)
        shutil.rmtree(scratch_dir, ignore_errors=True)
        os._exit(0)
    # Only a fork gets here. It runs at the bottom of the stack, and ends as any interpreter does.
    if order.request.becomes == "standby":
        _become(*standby.serve(order.request, order.files[0], output_dir))
    else:
        _become(order.request, Record())


def _install(scratch_dir: Path, file: str, lock: str) -> str | None:
    """Here and not in the agent, which must go on calling the operator meanwhile."""
    installed = scratch_dir / "installed"
    if not installed.exists():
        while (scratch_dir / requirements.RESTORING_FILE).exists():  # the bucket may hold the lock
            time.sleep(0.1)
        try:
            requirements.install(file, Path(lock))
        except Error as error:
            return str(error)
        installed.touch()
        os.execv(sys.executable, sys.orig_argv)  # only a new interpreter reads the new packages' .pth files
    return None


def _import_torch() -> str | None:
    try:
        with imports.for_forks():
            import torch

            if torch.__version__ < "2.6":
                return f"{sys.executable} has torch {torch.__version__}. Install torch 2.6 or later there."
            for module in _FOR_WORKERS:
                importlib.import_module(module)
    except Exception as error:
        return f"{sys.executable} cannot import torch ({error}). Install torch 2.6 or later there."
    return None


def _serve(channel: Channel, standbys: Standbys, ready: Ready | None) -> Order:
    """Returns only in a fork, with the order that it was made for."""
    woken, wake = socket.socketpair()
    wake.setblocking(False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(wake.fileno(), warn_on_full_buffer=False)
    ready_at = time.monotonic() + _STANDBY_SECONDS
    while True:
        while (order := standbys.next_to_fork()) is not None:
            if (pid := os.fork()) == 0:
                signal.set_wakeup_fd(-1)
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                for inherited in (channel, woken, wake):
                    inherited.close()
                standbys.close_in_fork()
                if order.request.becomes != "standby":
                    os.dup2(order.files[0], 1)
                    os.dup2(order.files[1], 2)
                    order.close_files()
                return order
            order.close_files()
            standbys.note_forked(order, pid)
        if ready is not None and (not standbys.is_importing or time.monotonic() > ready_at):
            channel.send(ready)
            ready = None
        others = standbys.sockets
        readable, _, _ = select.select([channel.socket, woken, *others], [], [], _LOOK_SECONDS if others else None)
        standbys.hear(readable)
        if woken in readable:
            woken.recv(4096)
            _report_exits(channel)
        if channel.socket not in readable:
            continue
        request, files = channel.receive()
        if isinstance(request, Fork):
            standbys.add(Order(request, files))
        elif isinstance(request, Kill):
            standbys.drop_waiting()
            _kill(channel, request.spare, standbys.groups)


def _report_exits(channel: Channel) -> None:
    for pid, code in processes.reap():
        channel.send(Exited(pid, code))


def _kill(channel: Channel, spare: Collection[int], standbys: Collection[int]) -> None:
    _report_exits(channel)
    channel.send(Killing())
    while processes.kill_descendants(spare, standbys):
        if select.select([channel.socket], [], [], 0.01)[0] and not channel.socket.recv(1, socket.MSG_PEEK):
            raise EOFError
        _report_exits(channel)
    channel.send(Killed(none_is_left=not spare))


def _become(request: Fork, imported: Record) -> None:
    if os.getsid(0) != os.getpid():
        os.setsid()  # as under torchrun
    processes.die_with_parent()
    processes.set_name(request.name)
    os.environ.update(request.environment)
    if request.becomes == "torchrun":
        _run_torchrun(request.arguments, request.master)
    elif request.becomes == "exec":
        _execute(request.arguments)
    else:
        _forget_random_state()
        script.run(*request.arguments, replay_imports=imported.replay)


def _run_torchrun(arguments: list[str], master: Address | None) -> None:
    from torch.distributed import run

    # A store's client that comes before its server backs off for up to 0.75 s.
    while master is not None:
        with contextlib.suppress(OSError), socket.create_connection((master.host, master.port), timeout=1):
            break
        time.sleep(0.005)
    with without_dns():
        run.run(run.parse_args(arguments))


def _execute(command: list[str]) -> NoReturn:
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        print(f"cannot run {command[0]!r}: {error.strerror}", file=sys.stderr)
        os._exit(127)


def _forget_random_state() -> None:
    """A new interpreter seeds these from the system. Python reseeds its own `random` at a fork."""
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.seed()
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
