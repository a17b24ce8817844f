"""The host runs ahead of the GPU, so a failed or stuck collective shows later and elsewhere than under gloo."""

import pickle

from support.local import write_script

ONE_RANK_SLEEPS = """
    import datetime, os, sys, time, torch, ddpjob
    import torch.distributed as dist
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    rank, timeout = dist.get_rank(), datetime.timedelta(seconds=int(sys.argv[1]))
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1).cuda())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    guard = ddpjob.protect(model, optimizer)
    for step in guard(range(20)):
        if step == 10:
            dist.distributed_c10d._set_pg_timeout(timeout)
        if step == 10 and rank == 1:
            time.sleep(1)  # so that rank 0 has been still for longer
            guard.report(late=1)
            with guard.busy(0.1):
                pass
            time.sleep(3600)
        model(torch.ones(1, 4, device="cuda")).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        weight = model.module.bias.item()
        (guard.output_dir / f"finished-{rank}").write_text(str(step))
"""


def test_the_hang_rule_names_the_rank_that_is_missing_from_the_collective(tmp_path, start_two_nodes, gpu):
    policy = {"maxRestarts": 0, "hangTimeoutSeconds": 8}
    run = start_two_nodes(gpu, script=write_script(tmp_path, ONE_RANK_SLEEPS), args=["600"], failurePolicy=policy)
    failure = run.fails()["lastFailure"]
    assert (failure["reason"], failure["rank"]) == ("Hung", 1), run.describe()
    traces = [pickle.loads((run.output / f"stacks/attempt-1/nccl-trace-{rank}").read_bytes()) for rank in range(2)]
    waiting, missing = (trace["entries"][-1]["collective_seq_id"] for trace in traces)
    assert waiting > missing


def test_no_rank_trains_on_after_a_collective_has_failed(tmp_path, start_two_nodes, gpu):
    """An abort ends the all-reduce half done, and the optimizer's kernels that are queued behind it then run."""
    # torch otherwise sleeps for a minute before it acts, so that every rank can write its trace.
    environment, policy = {"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "500"}, {"maxRestarts": 0}
    script = write_script(tmp_path, ONE_RANK_SLEEPS)
    run = start_two_nodes(gpu, script=script, args=["3"], failurePolicy=policy, env=environment)
    failure = run.fails()["lastFailure"]
    assert (run.output / "finished-0").read_text() == "9", run.describe()
    assert failure["reason"] == "NCCLError", run.describe()
