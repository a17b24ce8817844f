import os
import re
import signal
import subprocess
import urllib.request

import torch

from ddpjob_operator.client.in_folder import FolderClient
from support.local import COMMAND, TRAINEE, write_script
from support.trainee import assert_same_bits
from support.waiting import wait_for

SCRIPT = """
    import sys, time, torch, ddpjob
    from torch import nn
    run = ddpjob.init()
    x = torch.randn(200, 4)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, x.sum(1, keepdim=True)), 5, shuffle=True)
    model = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 1))
    model, optimizer, loader = run.prepare(model, torch.optim.SGD(model.parameters(), 0.01, 0.9), loader)
    for x, y in run.steps(loader, 300):
        loss = nn.functional.mse_loss(model(x), y)
        run.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        run.report(loss=loss)
        time.sleep(0 if (run.output_dir / "hurry").exists() else 0.1)
    run.export(model, "model.pt")
"""


def test_a_job_with_a_killed_worker_agrees_with_an_undisturbed_one_on_the_cpu(
    start, tmp_path, device, two_ranks, on_two_ranks
):
    options, environment = two_ranks
    run = start(*options, write_script(tmp_path, SCRIPT), env=environment)
    wait_for(lambda: run.status.get("progress", {}).get("step", 0) > 10, run.describe)
    scraped = urllib.request.urlopen(re.search(r"http://\S+", run.printed)[0], timeout=30).read().decode()
    assert bool(re.search(r"^ddpjob_gpu_memory_bytes\{", scraped, re.MULTILINE)) == (device == "cuda")
    assert "ddpjob_own_time_seconds{" in scraped
    os.kill(next(pid for pid, name in run.processes().items() if name == "ddpjob-rank1"), signal.SIGKILL)
    wait_for(lambda: "from the snapshot" in run.printed, run.describe)
    run.hurry()
    status = run.succeeds()
    assert (status["restarts"], status["lastFailure"]["rank"]) == (1, 1)
    assert [row["step"] for row in run.history()] == list(range(1, 301))

    def undisturbed():
        os.environ["DDPJOB_OUTPUT_DIR"] = str(tmp_path / "whole")
        exec((tmp_path / "train.py").read_text(), {})

    (tmp_path / "whole/hurry").mkdir(parents=True)
    on_two_ranks("cpu", undisturbed)
    torch.testing.assert_close(run.weights(), torch.load(tmp_path / "whole/model.pt"), atol=1e-4, rtol=0)


def test_the_doctor_checks_every_rank(tmp_path, device, two_ranks):
    options, environment = two_ranks
    done = subprocess.run(
        [*COMMAND, "doctor", *options], cwd=tmp_path, env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    backend = {"cpu": "gloo", "cuda": "nccl"}[device]
    assert re.findall(rf"\[rank (\d)\] ok +all-reduce +the sum over 2 .* {backend}: \S+ ms", done.stdout) == ["0", "1"]
    assert re.search(rf"transport +{'TCP' if device == 'cpu' else '(NET/|P2P|SHM)'}", done.stdout)
    assert re.search(r"ok +volume .* GiB free", done.stdout)
    assert list(tmp_path.iterdir()) == []


def test_running_out_of_gpu_memory_has_its_own_reason(start, tmp_path, gpu):
    script = write_script(tmp_path, "import torch; torch.empty(2**42, device='cuda')")
    status = start(script=script, gpusPerNode=1, failurePolicy={"maxRestarts": 0}).fails()
    assert status["lastFailure"]["reason"] == "CUDAOutOfMemory"


def test_the_classifier_example_learns_in_half_precision(start_two_nodes, gpu):
    run = start_two_nodes(gpu, module="ddpjob.examples.classifier", args=["--epochs=3", "--precision=fp16"])
    status = run.succeeds()
    assert (status["attempt"], status["protection"]) == (1, "Exact"), run.describe()
    assert status["progress"]["metrics"]["accuracy"] > 0.85


def test_the_own_loop_example_learns(start_two_nodes, gpu):
    run = start_two_nodes(gpu, module="ddpjob.examples.own_loop")
    assert run.succeeds()["protection"] == "Exact"
    torch.testing.assert_close(run.weights()["weight"].cpu(), torch.tensor([[2.0, -3.5]]), atol=0.02, rtol=0)


def test_a_planned_stop_repeats_no_step_and_a_lost_node_resumes_from_the_other(start_two_nodes, tmp_path, gpu):
    run = start_two_nodes(gpu, script=TRAINEE, args=["--pace", "0.1"])
    run.trains()
    os.kill(run.agent(0), signal.SIGTERM)
    run.trains(after_attempt=1)
    assert run.repeated_steps() == 0
    os.kill(run.agent(0), signal.SIGKILL)
    run.trains(after_attempt=2)
    run.hurry()
    assert run.succeeds()["protection"] == "Exact"
    assert "from the snapshot of rank 1" in run.printed
    whole = start_two_nodes(gpu, script=TRAINEE, output="whole")
    whole.succeeds()
    assert_same_bits(run.weights(), whole.weights())


def test_a_script_without_the_library_is_watched_and_may_record_a_cuda_graph(start, tmp_path, gpu):
    script = """
        import torch
        model, x = torch.nn.Linear(4, 1).cuda(), torch.ones(8, 4, device="cuda")
        optimizer = torch.optim.Adam(model.parameters(), capturable=True)
        def step():
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(3):
                step()
        torch.cuda.synchronize()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step()
        for _ in range(5):
            graph.replay()
        assert optimizer.state[model.bias]["step"] == 8
    """
    run = start(script=write_script(tmp_path, script), gpusPerNode=1, failurePolicy={"maxRestarts": 0})
    assert run.succeeds()["protection"] == "Watched"


def test_a_profile_and_stacks_see_the_devices_work_and_cost_no_restart(start, tmp_path, device, two_ranks):
    options, environment = two_ranks
    run = start(*options, write_script(tmp_path, SCRIPT), env=environment)
    wait_for(lambda: run.status.get("progress", {}).get("step", 0) > 3, run.describe)
    client = FolderClient(run.output)
    profile = client.profile("out", 2, path=tmp_path / "traces")
    assert [each.rank for each in profile.ranks] == [0, 1] and all(each.peers_share > 0 for each in profile.ranks)
    assert any(each.name.startswith("aten::") for each in profile.operations) == (device == "cpu")
    assert all(group.frames for group in client.stacks("out"))
    run.hurry()
    assert run.succeeds()["attempt"] == 1
