"""Workers are forks of a standby that has run the script's leading imports, and cannot tell that from a cold start."""

import json
import os
import signal

import pytest

from support.local import parent_of, write_script
from support.waiting import wait_for

# It notes the process that has imported it, which is a worker only if no standby has.
LIBRARY = """
    import atexit, os, sys, warnings
    importer, history = os.getpid(), []
    seen = [os.environ.get("CHOSEN"), sys.argv[1:], sys.modules["__main__"].__name__]
    os.environ["FROM_LIBRARY"] = "set"
    print("library says hello")
    warnings.warn("library is old", DeprecationWarning, stacklevel=2)
    atexit.register(print, "library says goodbye")
"""
RANKED = """
    import os
    importer, rank = os.getpid(), os.environ["RANK"]
"""
PER_ATTEMPT = """
    import os
    port = os.environ["MASTER_PORT"]
"""
SCRIPT = '''
    """The docstring."""
    from __future__ import annotations
    import os
    os.environ["CHOSEN"] = "before"
    import library
    os.environ["CHOSEN"] = "after"
    import rich.style, ranked, own
    import per_attempt
    import json, random, numpy, torch, torch.distributed as dist

    rank, attempt = os.environ["RANK"], os.environ["DDPJOB_ATTEMPT"]
    library.history.append(attempt)
    same = [
        __doc__, __name__, library.seen, library.history, ranked.rank, own.VALUE, os.environ["FROM_LIBRARY"],
        os.environ["CHOSEN"], sorted(os.environ), per_attempt.port == os.environ["MASTER_PORT"],
        random.random(), numpy.random.rand(), torch.rand(()).item(), len(os.listdir("/proc/self/fd")),
    ]
    with open(f"{os.environ['DDPJOB_OUTPUT_DIR']}/seen-{attempt}-{rank}", "w") as file:
        json.dump({"same": same, "pid": os.getpid(), "importers": [library.importer, ranked.importer]}, file)
    dist.init_process_group("gloo")
    dist.barrier()
    if (rank, attempt) == ("1", "1"):
        with open(own.__file__, "w") as file:
            file.write("VALUE = 'edited'")
        raise ValueError("the first attempt fails")
    dist.barrier()
    dist.destroy_process_group()
'''
WAITING = """
    import os, time
    import library
    print("worker", os.environ["DDPJOB_ATTEMPT"], os.getpid(), library.importer, library.seen[0])
    while not os.path.exists("finish"):
        time.sleep(0.02)
"""


@pytest.fixture
def installed(tmp_path):
    for name, text in {"library": LIBRARY, "ranked": RANKED, "per_attempt": PER_ATTEMPT}.items():
        write_script(tmp_path, text, f"site-packages/{name}.py")
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(tmp_path / "site-packages"), os.getenv("PYTHONPATH")]))}


def worker_of(run, attempt):
    """Its id, that of the process that has imported the library, and what the library saw."""
    start = f"worker {attempt} "
    wait_for(lambda: start in run.printed, run.describe)
    pid, importer, chosen = run.printed.split(start)[1].split()[:3]
    return int(pid), int(importer), chosen


def standbys_of(run):
    return [pid for pid, name in run.processes().items() if name.startswith("ddpjob-standby")]


@pytest.mark.parametrize("entry", ["script", pytest.param("module", marks=pytest.mark.soak)])
def test_each_attempt_sees_what_a_cold_start_sees_though_the_imports_run_once(start, tmp_path, installed, entry):
    write_script(tmp_path, SCRIPT)
    seen, printed = {}, {}
    for is_warm in (True, False):
        write_script(tmp_path, "VALUE = 1", "own.py")
        write_script(tmp_path, "7", f"out-{is_warm}/seed")
        target = {entry: "train.py" if entry == "script" else "train"}
        run = start(**target, args=["-x"], workersPerNode=2, warmStart=is_warm, env=installed, output=f"out-{is_warm}")
        failure = run.succeeds()["lastFailure"]["message"]
        seen[is_warm] = [json.loads(file.read_text()) for file in sorted(run.output.glob("seen-*"))]
        lines = ("library says hello", "train.py:6: DeprecationWarning: library is old", "library says goodbye")
        # Rank 0 is killed in the first attempt, and may not come to its goodbye.
        printed[is_warm] = [failure, *(min(run.printed.count(line), 3) for line in lines)]
        assert run.printed.count("since that one reads MASTER_PORT") == is_warm

    assert [each["same"] for each in seen[True]] == [each["same"] for each in seen[False]]
    assert [each["same"][5] for each in seen[True]] == [1, 1, "edited", "edited"]
    assert printed[True] == printed[False]
    assert printed[True][1:] == [3, 3, 3]
    assert all(each["importers"] == [each["pid"]] * 2 for each in seen[False])
    shared, of_rank = zip(*(each["importers"] for each in seen[True]), strict=True)
    assert (len(set(shared)), len(set(of_rank)), of_rank[:2]) == (1, 2, of_rank[2:])


def test_generators_that_a_package_makes_with_no_seed_differ_between_workers(start, tmp_path, installed):
    plain = "import os, random; importer, free, fixed = os.getpid(), random.Random(), random.Random(1)"
    write_script(tmp_path, plain, "site-packages/plain.py")
    write_script(tmp_path, "import numpy.random; free = numpy.random.default_rng()", "site-packages/arrays.py")
    script = """
        import os, plain, arrays
        drawn = plain.importer, plain.fixed.random(), plain.free.random(), arrays.free.random()
        with open(f"drawn-{os.environ['RANK']}", "w") as file:
            print(*drawn, file=file)
    """
    start(script=write_script(tmp_path, script), workersPerNode=2, env=installed).succeeds()
    by_rank = [(tmp_path / f"drawn-{rank}").read_text().split() for rank in (0, 1)]
    assert [first == second for first, second in zip(*by_rank, strict=True)] == [True, True, False, False]


def test_a_standby_is_replaced_when_the_script_changes_or_it_dies(start, tmp_path, installed):
    run = start(script=write_script(tmp_path, WAITING), env=installed, failurePolicy={"maxRestarts": 5})
    worker, first, _ = worker_of(run, 1)
    assert standbys_of(run) == [first]

    write_script(tmp_path, WAITING.replace("import library", "os.environ['CHOSEN'] = 'new'; import library"))
    os.kill(worker, signal.SIGKILL)
    worker, second, chosen = worker_of(run, 2)
    assert (standbys_of(run), chosen) == ([second], "new")

    os.kill(second, signal.SIGKILL)
    wait_for(lambda: "a standby is replaced, since it has ended" in run.printed, run.describe)
    os.kill(worker, signal.SIGKILL)
    _, third, _ = worker_of(run, 3)
    assert standbys_of(run) == [third]
    (tmp_path / "finish").touch()
    assert run.succeeds()["restarts"] == 2


def test_a_standby_that_does_not_fit_the_memory_limit_is_left_out(start, tmp_path, installed):
    limits = """
        import pathlib, ddpjob.linux.cgroup
        ddpjob.linux.cgroup._folders = lambda: [pathlib.Path(__file__).parent]
    """
    write_script(tmp_path, limits, "site-packages/sitecustomize.py")
    write_script(tmp_path, LIBRARY + "    ballast = b'x' * 2**26", "site-packages/library.py")
    write_script(tmp_path, str(2**31), "site-packages/memory.max")
    write_script(tmp_path, str(2**30), "site-packages/memory.current")
    run = start(script=write_script(tmp_path, WAITING), env=installed)
    worker, importer, _ = worker_of(run, 1)
    assert standbys_of(run) == [importer]

    write_script(tmp_path, str(2**31 - 2**25), "site-packages/memory.current")
    wait_for(lambda: "do not fit the memory limit" in run.printed and not standbys_of(run), run.describe)
    os.kill(worker, signal.SIGKILL)
    worker, importer, _ = worker_of(run, 2)
    assert importer == worker
    (tmp_path / "finish").touch()
    run.succeeds()


@pytest.mark.soak
def test_the_usual_libraries_are_all_imported_by_standbys(start, tmp_path, installed):
    script = """
        import os
        import accelerate, datasets, pandas, peft, wandb
        from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer
        from trl import SFTTrainer
        from torch.utils.tensorboard import SummaryWriter
        import lightning, pytorch_lightning
        import library
        from wandb.sdk.data_types._private import MEDIA_TMP
        assert library.importer != os.getpid() and os.path.isdir(MEDIA_TMP.name)
        assert lightning.pytorch.utilities.rank_zero_only.rank == int(os.environ["RANK"])
        print("folder:", MEDIA_TMP.name)
    """
    run = start(script=write_script(tmp_path, script), workersPerNode=2, env={**installed, "WANDB_MODE": "offline"})
    assert run.succeeds()["restarts"] == 0
    assert len({line for line in run.printed.splitlines() if "folder:" in line}) == 2


@pytest.mark.soak
def test_no_standby_outlives_its_warm_process_or_its_agent(start, tmp_path, installed):
    script = write_script(tmp_path, WAITING.replace("import library", "import library, ranked"))
    run = start(script=script, env=installed, failurePolicy={"maxRestarts": 5})
    for attempt, find_victim in enumerate((parent_of, lambda worker: parent_of(parent_of(worker))), start=1):
        worker, _, _ = worker_of(run, attempt)
        old = set(standbys_of(run))
        assert len(old) == 2
        os.kill(find_victim(worker), signal.SIGKILL)
        wait_for(lambda old=old: not old & run.processes().keys(), run.describe)
    worker_of(run, 3)
    (tmp_path / "finish").touch()
    run.succeeds()


def test_a_job_stops_while_its_worker_waits_for_an_import_that_never_ends(start, tmp_path, installed):
    write_script(tmp_path, RANKED + "    import time; time.sleep(1000)", "site-packages/ranked.py")
    run = start(script=write_script(tmp_path, "import ranked"), env=installed)
    wait_for(lambda: "ddpjob-standby0" in run.processes().values(), run.describe)
    run.process.terminate()
    assert run.ends(128 + signal.SIGTERM)["phase"] == "Suspended"
