"""torch's timeouts must not cut short what the hang rule allows. Its defaults of minutes are 4 s here."""

import pytest

from support.local import write_script

RANK_0_IS_BUSY = """
    import datetime, os, sys, time, torch, ddpjob
    import torch.distributed as dist
    from ddpjob.session import timeouts

    device, is_default, short = sys.argv[1], sys.argv[2] == "default", datetime.timedelta(seconds=4)
    if is_default:
        timeouts.DEFAULTS = (short,)
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    pair = dist.new_group([0, 1])
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1).to(device), process_group=pair)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    guard = ddpjob.protect(model, optimizer)
    store = dist.distributed_c10d._get_default_store()
    for step in guard(range(4)):
        if step in (2, 3) and dist.get_rank() == 0:
            with guard.busy(60):
                time.sleep(5)
            store.set(f"after {step}", "")
        elif step == 3:
            store.wait(["after 3"])
        model(torch.ones(1, 4, device=device)).sum().backward()
        if step == 0:  # only now, so that a slow start fails nothing
            dist.distributed_c10d._set_pg_timeout(short, pair)
            store.set_timeout(short)
        optimizer.step()
        optimizer.zero_grad()
        model.module.bias.item()
"""


def start_busy(start_two_nodes, folder, device, timeout, hang_seconds=600):
    script, environment = write_script(folder, RANK_0_IS_BUSY), {"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "500"}
    policy = {"maxRestarts": 0, "hangTimeoutSeconds": hang_seconds}
    return start_two_nodes(device, environment, script=script, args=[device, timeout], failurePolicy=policy)


def test_a_busy_rank_outlasts_the_default_timeouts_of_a_group_and_of_the_store(tmp_path, start_two_nodes, device):
    assert start_busy(start_two_nodes, tmp_path, device, "default").succeeds()["progress"]["step"] == 4


@pytest.mark.parametrize("case", [("own", 600), ("default", 0)], ids=["the script's choice", "no hang rule"])
def test_a_timeout_stays_where_nothing_takes_its_place(tmp_path, start_two_nodes, device, case):
    run = start_busy(start_two_nodes, tmp_path, device, *case)
    assert run.fails()["progress"]["step"] == 2
    assert "Timed out waiting 4000ms" in run.printed or "collective operation timeout" in run.printed


def test_the_defaults_are_back_between_a_trainers_calls_and_between_two_runs(tmp_path, start):
    script = """
        import os, torch, ddpjob
        import torch.distributed as dist
        from ddpjob.session.session import Session

        def minutes():
            backend = dist.group.WORLD._get_backend(torch.device("cpu"))
            timeout = getattr(backend, "wrapped_pg", backend).options._timeout
            assert timeout == dist.distributed_c10d._get_default_store().timeout
            return timeout.total_seconds() / 60

        dist.init_process_group("gloo")
        for run in range(2):
            model = torch.nn.Linear(1, 1)
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            guard = ddpjob.protect(model, optimizer)
            assert minutes() == 30
            for step in guard(range(10**6)):
                optimizer.step()
                if minutes() > 30:
                    Session.active.allow_any_time()
                    assert minutes() == 30
                    break
            for step in guard(range(2)):
                optimizer.step()
            assert minutes() > 30
    """
    environment, policy = {"TORCH_DISTRIBUTED_DEBUG": "DETAIL"}, {"maxRestarts": 0}
    start(script=write_script(tmp_path, script), gpusPerNode=0, env=environment, failurePolicy=policy).succeeds()
