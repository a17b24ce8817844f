"""Prints what a script can see of the way it was started."""

import atexit
import json
import multiprocessing
import os
import random
import signal
import sys
import threading

import __main__

os.environ["CUDA_VISIBLE_DEVICES"] = "3"

import numpy
import torch


def from_child(_):
    return os.environ["CUDA_VISIBLE_DEVICES"]


def describe():
    loader = torch.utils.data.DataLoader([0], num_workers=1, collate_fn=from_child)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        spawned = pool.map(from_child, [0])
    return {
        "path": sys.path,
        "argv": sys.argv,
        "orig_argv": sys.orig_argv[1:],
        "main": [__name__, __file__, __package__, __spec__ and __spec__.name, __main__.from_child is from_child],
        "globals": sorted(globals()),
        "process": [multiprocessing.current_process().name, multiprocessing.parent_process()],
        "children": [multiprocessing.get_start_method(), list(loader), spawned],
        "own_session": os.getsid(0) == os.getpid(),
        "signals": [
            str(signal.getsignal(each)).partition(" at ")[0] for each in (signal.SIGINT, signal.SIGTERM, signal.SIGCHLD)
        ],
        "unbuffered": sys.stdout.write_through,
        "threads": torch.get_num_threads(),
        "cuda_is_initialized": torch.cuda.is_initialized(),
    }


if __name__ == "__main__":
    drawn = [torch.rand(()).item(), numpy.random.rand(), random.random()]
    seen = {"same": describe(), "environment": dict(os.environ), "drawn": drawn}
    # Never closed: only an interpreter that ends in the usual way waits for the thread, calls back and flushes.
    file = open(f"{sys.argv[1]}-{os.environ['RANK']}.json", "w")  # noqa: SIM115, PTH123
    threading.Timer(0.2, seen.update, kwargs={"thread": "finished"}).start()
    atexit.register(lambda: json.dump(seen, file))
