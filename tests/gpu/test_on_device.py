import json
import os
import threading
import time

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import ddpjob
from ddpjob.session.session import Session
from support.trainee import assert_same_bits
from support.workers import on_one_worker

X = torch.randn(40, 4, generator=torch.Generator().manual_seed(0))


def training(folder, steps, device, precision):
    def train():
        run = ddpjob.init(output_dir=folder, precision=precision)
        assert (run.device.type, torch.distributed.get_backend()) == (device, {"cpu": "gloo", "cuda": "nccl"}[device])
        model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
        loader = DataLoader([{"x": x, "nested": [x[:1]]} for x in X], 2, shuffle=True)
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

    return train


def losses(folder):
    return [json.loads(line)["loss"] for line in (folder / "metrics.jsonl").read_text().splitlines()]


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("bf16", 2e-3), ("fp16", 1e-3)])
def test_a_resumed_run_agrees_with_an_undisturbed_one_on_the_cpu(tmp_path, on_two_ranks, device, precision, tolerance):
    on_two_ranks(device, training(tmp_path / "resumed", 7, device, precision))
    resumed = on_two_ranks(device, training(tmp_path / "resumed", 20, device, precision))[0]
    whole = on_two_ranks("cpu", training(tmp_path / "whole", 20, "cpu", "fp32"))[0]
    torch.testing.assert_close(resumed, whole, atol=tolerance, rtol=0)
    assert losses(tmp_path / "resumed") == pytest.approx(losses(tmp_path / "whole"), abs=10 * tolerance)


def test_synchronized_batch_norm_sees_the_global_batch_on_gpus_and_warns_on_cpus(tmp_path, capfd, on_two_ranks, device):
    def train():
        run = ddpjob.init(output_dir=tmp_path)
        model, loader = run.prepare(nn.BatchNorm1d(4, momentum=1), DataLoader(X, 20), sync_batch_norm=True)
        for x in run.steps(loader, 1):
            run.backward(model(x).mean())
        return run.unwrap(model).running_mean.cpu()

    seen = X if device == "cuda" else X[:20]
    torch.testing.assert_close(on_two_ranks(device, train)[0], seen.mean(dim=0), atol=1e-5, rtol=0)
    assert ("synchronized batch norm needs GPUs" in capfd.readouterr().err) == (device == "cpu")


def test_a_step_never_waits_for_the_device(tmp_path, on_two_ranks, device):
    def train():
        run = ddpjob.init(output_dir=tmp_path)
        model = nn.Linear(4, 1)
        loader = DataLoader(TensorDataset(X), 1)
        model, optimizer, loader = run.prepare(model, torch.optim.SGD(model.parameters(), lr=0.01), loader)
        for (x,) in run.steps(loader, 15):
            loss = model(x).square().mean()
            run.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
            run.report(loss=loss)
            if device == "cuda":  # DDP's own second step does, when it rebuilds its buckets
                torch.cuda.set_sync_debug_mode("error" if 3 <= run.step < 14 else "default")

    on_two_ranks(device, train)
    assert len(losses(tmp_path)) == 15


def test_data_parallel_splits_a_batch_over_the_gpus_or_runs_it_whole(tmp_path, device):
    class Telling(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            return y, torch.tensor([[len(x), y.dtype == torch.bfloat16]], device=x.device)

    def train():
        run = ddpjob.init(output_dir=tmp_path, strategy="data_parallel", precision="bf16")
        model, loader = run.prepare(Telling(4, 1), DataLoader(X[:30], 30))
        for x in run.steps(loader, 1):
            y, told = model(x)
            run.backward(y.mean())
        return told.tolist(), model.weight.grad.cpu()

    told, gradient = on_one_worker(train, DDPJOB_GPUS_PER_NODE=int(device == "cuda"))
    devices = torch.cuda.device_count() if device == "cuda" else 1
    assert told == [[len(part), 1] for part in X[:30].chunk(devices)]
    torch.testing.assert_close(gradient[0], X[:30].mean(dim=0), atol=0.02, rtol=0)


def test_dropout_repeats_after_a_resume_also_inside_a_recurrent_layer(tmp_path, device):
    def training(folder, steps):
        def train():
            os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
            torch.use_deterministic_algorithms(True)
            run = ddpjob.init(output_dir=folder)
            model, loader = nn.LSTM(4, 8, 2, dropout=0.5), DataLoader(X, 4, shuffle=True)
            model, optimizer, loader = run.prepare(model, torch.optim.Adam(model.parameters()), loader)
            for x in run.steps(loader, steps):
                run.backward(nn.functional.dropout(model(x)[0]).square().mean())
                optimizer.step()
                optimizer.zero_grad()
            return Session.active.inexact, {key: each.cpu() for key, each in model.state_dict().items()}

        return on_one_worker(train, DDPJOB_GPUS_PER_NODE=int(device == "cuda"))

    training(tmp_path / "resumed", 7)
    doubt, resumed = training(tmp_path / "resumed", 15)
    assert_same_bits(resumed, training(tmp_path / "whole", 15)[1])
    assert doubt is None


def test_all_passes_over_a_loader_share_one_side_stream(tmp_path, gpu):
    """The allocator keeps memory apart for each stream."""

    def train():
        run = ddpjob.init(output_dir=tmp_path)
        loader = run.prepare(DataLoader(X, 8), train=False)
        for _ in range(5):
            assert sum(len(x) for x in loader if x.is_cuda) == len(X)
        return {segment["stream"] for segment in torch.cuda.memory_snapshot()} - {0}

    assert len(on_one_worker(train, DDPJOB_GPUS_PER_NODE=1)) == 1


@pytest.mark.parametrize("processes", [0, 1])
@pytest.mark.parametrize("pin_memory", [False, True])
def test_batches_are_pinned_only_if_the_loader_asks_for_it(tmp_path, gpu, pin_memory, processes):
    def train():
        run = ddpjob.init(output_dir=tmp_path)
        loader = run.prepare(DataLoader(X, 8, pin_memory=pin_memory, num_workers=processes), train=False)
        before = torch.cuda.host_memory_stats().get("num_host_alloc", 0)
        batches = list(loader)
        return torch.cuda.host_memory_stats().get("num_host_alloc", 0) > before, torch.cat(batches).cpu()

    has_pinned, seen = on_one_worker(train, DDPJOB_GPUS_PER_NODE=1)
    assert torch.equal(seen, X)
    assert has_pinned == pin_memory


def test_the_thread_that_sends_reports_sleeps_while_it_waits_for_the_gpu(tmp_path, gpu):
    def train():
        run = ddpjob.init(output_dir=tmp_path)
        (thread,) = (each for each in threading.enumerate() if each.name == "ddpjob-reports")
        loss = torch.ones((), device=run.device)
        run.report(loss=loss)
        torch.cuda.synchronize()
        started = time.monotonic()
        torch.cuda._sleep(3 * 10**9)
        run.report(loss=loss)
        torch.cuda.synchronize()
        return time.clock_gettime(time.pthread_getcpuclockid(thread.ident)) / (time.monotonic() - started)

    assert on_one_worker(train, DDPJOB_GPUS_PER_NODE=1) < 0.25


def test_a_resume_holds_no_copy_of_the_optimizers_state_in_host_memory(tmp_path, on_two_ranks, gpu):
    def train():
        run = ddpjob.init(output_dir=tmp_path)
        model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(3)))
        optimizer, given = torch.optim.Adam(model.parameters()), []
        optimizer.register_load_state_dict_pre_hook(lambda _, state: given.extend(state["state"].values()))
        model, optimizer, loader = run.prepare(model, optimizer, DataLoader(torch.ones(8, 64)))
        for x in run.steps(loader, 2):
            run.backward(model(x).mean())
            optimizer.step()
        return {(name, tensor.device.type) for state in given for name, tensor in state.items()}

    on_two_ranks(gpu, train)
    assert on_two_ranks(gpu, train) == [{("step", "cpu"), ("exp_avg", "cuda"), ("exp_avg_sq", "cuda")}] * 2


def test_weighted_steps_and_a_second_run_in_the_same_process_agree_with_the_cpu(tmp_path, on_two_ranks, device):
    def training(folder):
        def train():
            outputs = []
            for rate in (0.1, 0.01):
                run = ddpjob.init(output_dir=folder)
                model, loader = nn.Linear(4, 1), DataLoader(X, 4, shuffle=True)
                optimizer = torch.optim.SGD(model.parameters(), lr=rate)
                model, optimizer, loader = run.prepare(model, optimizer, loader, global_batch_size=16)
                for x in run.steps(loader, 6):
                    run.backward(model(x).square().mean(), weight=(x > 0).sum())
                    run.clip_grad_norm_(model.parameters(), 1.0)
                    optimizer.step()
                    optimizer.zero_grad()
                with torch.no_grad():
                    outputs.append(run.gather(*map(model, run.prepare(DataLoader(X, 7), train=False))).cpu())
            return outputs

        return train

    found, expected = on_two_ranks(device, training(tmp_path / "a")), on_two_ranks("cpu", training(tmp_path / "b"))
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)
