"""Each test runs on the CPU too, so that its body is known to work. Only the device differs."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import ddpjob
from support.workers import on_one_worker

X = torch.randn(40, 4, generator=torch.Generator().manual_seed(0))


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    # Unlike `is_available`, this leaves CUDA usable in a fork.
    if request.param == "cuda" and not torch.cuda.device_count():
        pytest.skip("this machine has no GPU")
    return request.param


def train(folder, steps, device, precision):
    def work():
        run = ddpjob.init(output_dir=folder, precision=precision)
        assert (run.device.type, torch.distributed.get_backend()) == (device, {"cpu": "gloo", "cuda": "nccl"}[device])
        model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
        loader = DataLoader([{"x": x, "nested": [x[:1]]} for x in X], 4, shuffle=True)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
        model, optimizer, loader = run.prepare(model, optimizer, loader, global_batch_size=8)
        for batch in run.steps(loader, steps):
            assert batch["nested"][0].device == run.device
            # Small enough for fp16's first scale, so that no step is skipped.
            loss = 0.1 * nn.functional.mse_loss(model(batch["x"]), batch["nested"][0])
            run.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
            run.report(loss=loss)
        return ddpjob.load_weights(run.export(model, "model.safetensors"))

    return on_one_worker(work, DDPJOB_GPUS_PER_NODE=int(device == "cuda"))


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("bf16", 1e-3), ("fp16", 1e-3)])
def test_a_resumed_run_agrees_with_an_undisturbed_one_on_the_cpu(tmp_path, device, precision, tolerance):
    train(tmp_path / "resumed", 7, device, precision)
    resumed = train(tmp_path / "resumed", 20, device, precision)
    torch.testing.assert_close(resumed, train(tmp_path / "whole", 20, "cpu", "fp32"), atol=tolerance, rtol=0)
