import os

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import ddpjob
from support.sharded import build, set_up, take_step, whole_state
from support.trainee import assert_same_bits


def be_deterministic():
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)


def on_cpu(model):
    return {key: each.cpu() for key, each in whole_state(model).items()}


@pytest.mark.parametrize("layout", ["fsdp", "tp", "zero"])
def test_a_sharded_script_resumes_to_the_bits_of_the_plain_one(tmp_path, on_two_ranks, gpu, layout):
    """tests/local runs these on the CPU."""

    def train(folder, steps):
        be_deterministic()
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        model, optimizer = set_up(layout, device=gpu)
        for step in (ddpjob.protect(model, optimizer, output_dir=folder) if folder else iter)(range(steps)):
            take_step(model, optimizer, step)
        return on_cpu(model)

    on_two_ranks(gpu, lambda: train(tmp_path, 3))
    resumed = on_two_ranks(gpu, lambda: train(tmp_path, 6))[0]
    assert "resuming at step 3" in (tmp_path / "train.log").read_text()
    assert_same_bits(resumed, on_two_ranks(gpu, lambda: train(None, 6))[0])
    assert_same_bits(ddpjob.load_weights(tmp_path), resumed)


def test_fsdp_from_the_meta_device_in_bf16_resumes_evaluates_and_exports(tmp_path, on_two_ranks, device):
    def train(folder, steps):
        be_deterministic()
        run = ddpjob.init(output_dir=folder, strategy="fsdp", precision="bf16")
        data = torch.randn(21, 5)
        with torch.device("meta"):
            model = build()
        optimizer = torch.optim.AdamW(model.parameters())
        model, optimizer, loader = run.prepare(model, optimizer, DataLoader(data, 2), global_batch_size=8)
        for x in run.steps(loader, steps):
            run.backward(model(x).square().mean(), weight=len(x))
            run.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
        with torch.no_grad():
            assert len(run.gather(*[model(x) for x in run.prepare(DataLoader(data[:5], 2), train=False)])) == 5
        assert_same_bits(ddpjob.load_weights(run.export(model, "model.safetensors")), weights := on_cpu(model))
        dist.barrier()
        return weights

    on_two_ranks(device, lambda: train(tmp_path / "out", 2))
    resumed = on_two_ranks(device, lambda: train(tmp_path / "out", 5))[0]
    assert_same_bits(resumed, on_two_ranks(device, lambda: train(tmp_path / "unbroken", 5))[0])
