"""Runs a function as the workers of one run: real processes in a real process group, forked to skip the imports."""

import atexit
import gc
import multiprocessing
import os
import pickle
import socket
import sys
import tempfile
import traceback
from multiprocessing import connection
from pathlib import Path

import torch
import torch._dynamo  # an optimizer's first use would import it in every worker

import ddpjob
import ddpjob.frontends.guard.api
import ddpjob.frontends.run


class Killed(Exception):
    pass


def die():
    """Ends the worker with no cleanup at all."""
    os._exit(9)


def on_workers(count, train, **environment):
    """Returns each rank's result. Raises the first ddpjob.Error, or Killed if a worker died."""
    with socket.create_server(("127.0.0.1", 0)) as listener, tempfile.TemporaryDirectory() as folder:
        port = listener.getsockname()[1]
        # Where torchrun's agent would host the store. It listens before any worker starts, as under torchrun.
        host = multiprocessing.get_context("fork").Process(target=_host_store, args=(listener, port))
        environment = {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": port,
            "WORLD_SIZE": count,
            "LOCAL_WORLD_SIZE": count,
            "TORCHELASTIC_USE_AGENT_STORE": True,
            "TORCHELASTIC_RESTART_COUNT": 0,
            "DDPJOB_GPUS_PER_NODE": 0,
            **environment,
        }
        files = [Path(folder, str(rank)) for rank in range(count)]
        workers = [
            multiprocessing.get_context("fork").Process(target=_work, args=(train, rank, environment, files[rank]))
            for rank in range(count)
        ]
        try:
            for process in (host, *workers):
                process.start()
            while any(each.is_alive() for each in workers) and not any(each.exitcode for each in workers):
                assert host.is_alive(), "the store has ended"
                connection.wait([each.sentinel for each in workers if each.is_alive()], 0.1)
        finally:
            for process in (*workers, host):
                process.kill()
                process.join()
        results = [pickle.loads(file.read_bytes()) for file in files if file.exists()]
    if any(each.exitcode == 9 for each in workers):
        raise Killed
    if errors := [result for result in results if isinstance(result, Exception)]:
        raise min(errors, key=lambda error: not isinstance(error, ddpjob.Error))
    assert len(results) == count, [each.exitcode for each in workers]
    return results


def on_one_worker(train, **environment):
    return on_workers(1, train, **environment)[0]


def _host_store(listener, port):
    """Without libuv, which in older versions of torch cannot take over a socket."""
    store = torch.distributed.TCPStore(
        "127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.fileno(), use_libuv=False
    )
    store.wait(["never"])


def _work(train, rank, environment, file):
    os.environ.update({name: str(value) for name, value in {"RANK": rank, "LOCAL_RANK": rank, **environment}.items()})
    atexit._clear()
    gc.freeze()  # as in the warm process
    vars(sys).pop("last_value", None)  # pytest sets it after a failure
    try:
        result = train()
    except BaseException as error:
        sys.last_value = error  # as the interpreter does
        result = error if isinstance(error, ddpjob.Error) else AssertionError(f"rank {rank}: {traceback.format_exc()}")
    atexit._run_exitfuncs()
    unfinished = file.with_suffix(".tmp")
    unfinished.write_bytes(pickle.dumps(result))
    unfinished.rename(file)
    os._exit(isinstance(result, Exception))
