"""The warm process: it has imported torch, and forks whatever its agent asks for.

Most of a cold restart is imports, and a fork skips them. To keep a fork as good as a new interpreter, this process
starts no thread, touches no GPU and runs no user code. It is the parent of all that a job starts, so it also reaps
and kills, even after its agent was killed.
"""

import contextlib
import gc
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
from ddpjob.agent.spawn import processes, script
from ddpjob.agent.spawn.orders import Address, Exited, Fork, Kill, Killed, Killing, Ready, Started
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


def main() -> None:
    channel = Channel(socket.socket(fileno=int(sys.argv[1])))
    scratch_dir, needs_torch = sys.argv[2], sys.argv[3] == "torch"
    processes.set_name("ddpjob-warm")
    processes.adopt_orphans()
    try:
        problem = _install(Path(scratch_dir), *sys.argv[4:]) if sys.argv[4:] else None
        problem = problem or (_import_torch() if needs_torch else None)
        channel.send(Ready(problem))
        request = _serve(channel)
    except (EOFError, ConnectionError):
        processes.end_descendants(seconds=60)
        shutil.rmtree(scratch_dir, ignore_errors=True)
        os._exit(0)
    # Only a fork gets here. It runs at the bottom of the stack, and ends as any interpreter does.
    _become(request)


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
    # Should an import ask whether there is a GPU, this makes it ask in a way that a fork survives.
    fork_safe_check = "PYTORCH_NVML_BASED_CUDA_CHECK"
    users_choice = os.environ.get(fork_safe_check)
    os.environ[fork_safe_check] = "1"
    gc.disable()  # imports make next to no garbage, and looking for it slows them
    try:
        import torch

        if torch.__version__ < "2.6":
            return f"{sys.executable} has torch {torch.__version__}. Install torch 2.6 or later there."
        for module in _FOR_WORKERS:
            importlib.import_module(module)
    except Exception as error:
        return f"{sys.executable} cannot import torch ({error}). Install torch 2.6 or later there."
    finally:
        del os.environ[fork_safe_check]
        os.environ.update({} if users_choice is None else {fork_safe_check: users_choice})
    gc.freeze()  # so that a collection in a fork does not copy every page
    gc.enable()
    return None


def _serve(channel: Channel) -> Fork:
    """Returns only in a fork, with the request that it was made for."""
    woken, wake = socket.socketpair()
    wake.setblocking(False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(wake.fileno(), warn_on_full_buffer=False)
    while True:
        readable, _, _ = select.select([channel.socket, woken], [], [])
        if woken in readable:
            woken.recv(4096)
            _report_exits(channel)
        if channel.socket not in readable:
            continue
        request, outputs = channel.receive()
        if isinstance(request, Kill):
            _kill(channel, request.spare)
            continue
        assert isinstance(request, Fork)
        if (pid := os.fork()) == 0:
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            for inherited in (channel, woken, wake):
                inherited.close()
            os.dup2(outputs[0], 1)
            os.dup2(outputs[1], 2)
        for output in outputs:
            os.close(output)
        if pid == 0:
            return request
        channel.send(Started(pid))


def _report_exits(channel: Channel) -> None:
    for pid, code in processes.reap():
        channel.send(Exited(pid, code))


def _kill(channel: Channel, spare: Collection[int]) -> None:
    _report_exits(channel)
    channel.send(Killing())
    while processes.kill_descendants(spare):
        if select.select([channel.socket], [], [], 0.01)[0] and not channel.socket.recv(1, socket.MSG_PEEK):
            raise EOFError
        _report_exits(channel)
    channel.send(Killed(none_is_left=not spare))


def _become(request: Fork) -> None:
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
        script.run(*request.arguments)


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
