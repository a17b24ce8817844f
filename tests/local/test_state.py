"""What is saved, what comes back, and what is refused."""

import hashlib
import json
import pickle
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy
import onnxruntime
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.utils.data import DataLoader

import ddpjob
from ddpjob.linux import cgroup
from ddpjob.state.cursor import Cursor
from support.stored_names import capture
from support.trainee import assert_same_bits
from support.workers import on_one_worker, on_workers

X = torch.randn(24, 4, generator=torch.Generator().manual_seed(0))


def small_model():
    return nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Dropout(0.1), nn.Linear(6, 1))


def training(
    folder, steps, make_model=small_model, each_step=None, after=None, make_optimizer=torch.optim.Adam, **options
):
    def train():
        run = ddpjob.init(output_dir=folder, **options)
        model = make_model()
        optimizer, loader = make_optimizer(model.parameters()), DataLoader(X, 3, shuffle=True)
        # NumPy's numbers are what `weights_only` would refuse at the resume.
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: numpy.cos(step / 20))
        scheduler, loader, optimizer, model = run.prepare(scheduler, loader, optimizer, model, global_batch_size=6)
        for x in run.steps(loader, steps):
            run.backward(nn.functional.mse_loss(model(x), x[:, :1]))
            run.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            if each_step and run.stepped:
                each_step(run, model)
        return after(run, model) if after else run.unwrap(model).state_dict()

    return train


def checkpoints(folder):
    return sorted(entry.name for entry in (folder / "checkpoints").iterdir())


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_resumes_with_the_same_bits_and_stays_near_fp32(tmp_path, precision):
    def weights(folder, steps, precision):
        return on_workers(2, training(tmp_path / folder, steps, precision=precision))[0]

    weights("resumed", 3, precision)
    mixed, full = weights("whole", 8, precision), weights("full", 8, "fp32")
    assert_same_bits(weights("resumed", 8, precision), mixed)
    torch.testing.assert_close(mixed, full, atol=5e-3, rtol=0)
    assert not torch.equal(mixed["0.weight"], full["0.weight"])


def test_the_fp16_scale_is_part_of_the_state(tmp_path):
    def scale(steps):
        def loud_model():
            model = small_model()
            nn.init.constant_(model[3].bias, 100)  # gradients overflow until the scale has come down
            return model

        on_one_worker(training(tmp_path, steps, loud_model, precision="fp16"))
        state = torch.load(tmp_path / f"checkpoints/step-{steps}-a1/state.pt", weights_only=True)
        return state["objects"]["scaler 0"]["state"]["scale"]

    assert (scale(2), scale(3)) == (2.0**14, 2.0**13)


def test_several_models_and_optimizers_and_a_registered_object_resume(tmp_path):
    def train(folder, epochs):
        run = ddpjob.init(output_dir=tmp_path / folder)
        bare = [small_model(), nn.Linear(1, 1)]
        average = torch.optim.swa_utils.AveragedModel(bare[0])
        run.register("average", average)
        optimizers = run.prepare(*(torch.optim.Adam(model.parameters(), lr=0.1) for model in bare))
        # Made after their optimizers were resumed, which resets the learning rates.
        schedulers = run.prepare(
            *(torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(each, 5) for each in optimizers)
        )
        first, second, loader = run.prepare(*bare, DataLoader(X, 3))
        nn.init.zeros_(bare[1].bias)  # after `prepare`, and still before the resume
        for _ in run.epochs(epochs):
            for x in loader:
                run.backward(second(first(x)).square().mean())
                for optimizer in optimizers:
                    optimizer.step()
                    optimizer.zero_grad()
                average.update_parameters(bare[0])
            for scheduler in schedulers:
                scheduler.step()
        return nn.ModuleList([*bare, average]).state_dict()

    on_workers(2, lambda: train("resumed", 2))
    assert_same_bits(on_workers(2, lambda: train("resumed", 3))[1], on_workers(2, lambda: train("whole", 3))[0])
    files = list((tmp_path / "resumed").rglob("*.safetensors"))
    assert {file.stem for file in files} == {"model", "model-1", "optimizer", "registered"}
    assert all(safetensors.torch.load_file(file) for file in files)


class Odd(nn.Module):
    """Tied weights, a compiled part, strided and empty tensors, an infinite mask, and every width of type."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), torch.compile(nn.Linear(4, 4), backend="eager")
        self.second.weight = self.first.weight
        self.register_buffer("mask", torch.tensor([0, -torch.inf, torch.inf]))
        self.register_buffer("strided", torch.arange(6).view(2, 3).t())
        self.register_buffer("empty", torch.zeros(0, 2))
        for dtype in (torch.bool, torch.bfloat16, torch.float64):
            self.register_buffer(f"as_{dtype}".replace(".", "_"), torch.ones(3, dtype=dtype))

    def forward(self, x):
        return self.second(self.first(x))[:, :1]


def test_the_safetensors_library_opens_checkpoints_and_exports_under_the_models_own_keys(tmp_path):
    def export(run, model):
        run.export(model, "odd.pt")
        run.export(torch.compile(model, backend="eager"), "deep/odd.safetensors")
        assert (tmp_path / "deep/odd.safetensors").exists(), "on every rank"
        return run.unwrap(model).state_dict()

    on_workers(2, training(tmp_path, 2, lambda: torch.compile(Odd(), backend="eager")))
    weights = {
        key.replace("_orig_mod.", ""): value
        for key, value in on_workers(2, training(tmp_path, 4, Odd, after=export))[0].items()
    }
    assert {"first.weight", "second.weight"} <= weights.keys()
    assert_same_bits(safetensors.torch.load_file(tmp_path / "checkpoints/step-4-a1/model.safetensors"), weights)
    assert_same_bits(safetensors.torch.load_file(tmp_path / "deep/odd.safetensors"), weights)
    assert_same_bits(torch.load(tmp_path / "odd.pt", weights_only=True), weights)
    for path in ("", "checkpoints", "checkpoints/step-4-a1", "odd.pt", "deep/odd.safetensors"):
        assert_same_bits(ddpjob.load_weights(tmp_path / path), weights)


def test_after_the_loop_every_export_is_waited_for_and_a_second_save_of_its_step_says_that_it_keeps_nothing(tmp_path):
    def change_and_keep(run, model):
        for value in (1, 2):
            time.sleep(0.2 * run.is_main)
            nn.init.constant_(run.unwrap(model)[3].bias, value)
            assert ddpjob.load_weights(run.export(model, "model.pt"))["3.bias"] == value
            run.gather(None)
        run.save()

    on_workers(2, training(tmp_path, 2, after=change_and_keep))
    assert "step 2 has its checkpoint already" in (tmp_path / "train.log").read_text()


def test_onnxruntime_gives_the_exported_models_outputs_for_any_batch_size(tmp_path):
    def export(run, model):
        run.export(model, "model.onnx", example=X[:3])
        assert model.training
        return model.eval()(X).detach()

    expected = on_workers(2, training(tmp_path, 3, after=export))[0]
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (outputs,) = session.run(None, {session.get_inputs()[0].name: X.numpy()})
    torch.testing.assert_close(torch.from_numpy(outputs), expected)


def test_keep_and_named_checkpoints(tmp_path):
    def save_best(run, model):
        if run.step + 1 in (2, 3):
            run.save("best")

    on_workers(
        2, training(tmp_path / "run", 9, each_step=save_best, checkpoint_every_steps=2), DDPJOB_CHECKPOINT_KEEP=2
    )
    assert checkpoints(tmp_path / "run") == ["best", "named", "step-8-a1", "step-9-a1"]
    at_step_3 = on_workers(2, training(tmp_path / "short", 3))[0]
    assert_same_bits(ddpjob.load_weights(tmp_path / "run/checkpoints/best"), at_step_3)


@pytest.mark.parametrize("leaving", ["break", "raise"])
def test_a_save_before_a_break_is_kept_but_a_half_done_step_is_never_resumed_from(tmp_path, leaving):
    def train():
        run = ddpjob.init(output_dir=tmp_path)
        model, loader = run.prepare(small_model(), DataLoader(X, 3))
        try:
            for _ in run.epochs(5):
                for x in loader:
                    run.backward(model(x).mean())
                run.save()
                run.save("last")
                if leaving == "break":
                    break
                raise KeyError
        except KeyError:
            run.save()
            raise

    if leaving == "break":
        on_one_worker(train)
    else:
        with pytest.raises(AssertionError, match="KeyError"):
            on_one_worker(train)
    assert checkpoints(tmp_path) == ["last", "named"] + ["step-8-a1"] * (leaving == "break")


def test_nothing_is_saved_in_the_middle_of_a_scripts_own_accumulation(tmp_path):
    def train():
        run = ddpjob.init(output_dir=tmp_path, checkpoint_every_steps=1)
        model = small_model()
        model, optimizer, loader = run.prepare(model, torch.optim.SGD(model.parameters()), DataLoader(X, 3))
        for x in run.steps(loader, 6):
            model(x).mean().backward()
            if run.every(3):
                optimizer.step()
                optimizer.zero_grad()

    on_one_worker(train)
    assert checkpoints(tmp_path) == ["step-3-a1", "step-6-a1"]


def test_init_from_takes_only_weights_and_only_at_the_first_start(tmp_path):
    base = on_one_worker(training(tmp_path / "base", 5))
    start_from = {"DDPJOB_INIT_FROM": tmp_path / "base/checkpoints/step-5-a1"}
    for weights in on_workers(2, training(tmp_path / "tuned", 0), **start_from):
        assert_same_bits(weights, base)
    tuned = on_workers(2, training(tmp_path / "tuned", 2), **start_from)[0]
    assert checkpoints(tmp_path / "tuned") == ["step-2-a1"]
    assert_same_bits(on_workers(2, training(tmp_path / "tuned", 2), **start_from)[0], tuned)
    with pytest.raises(ddpjob.Error, match="there is no checkpoint at"):
        on_workers(2, training(tmp_path / "other", 2), DDPJOB_INIT_FROM=tmp_path / "nothing")


def test_a_damaged_checkpoint_is_skipped_and_the_result_is_the_same(tmp_path):
    expected = on_workers(2, training(tmp_path, 6, checkpoint_every_steps=3))[0]
    (tmp_path / "checkpoints/step-6-a1/optimizer.safetensors").write_bytes(b"torn")
    assert_same_bits(on_workers(2, training(tmp_path, 6))[1], expected)
    assert "skipping the damaged checkpoint" in (tmp_path / "train.log").read_text()
    assert_same_bits(ddpjob.load_weights(tmp_path / "checkpoints/step-6-a1"), expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"make_model": lambda: nn.Linear(4, 1)}, "only in the model: weight, bias; only in the checkpoint: 0.weight"),
        ({"make_model": lambda: nn.Sequential(*small_model()[:3], nn.Linear(6, 2))}, r"3.weight \[1, 6\] -> \[2, 6\]"),
        ({"make_optimizer": torch.optim.SGD}, "it was Adam and is now SGD"),
    ],
)
def test_a_checkpoint_of_another_script_is_refused_and_left_untouched(tmp_path, changes, message):
    on_one_worker(training(tmp_path, 2))
    before = {file: file.read_bytes() for file in tmp_path.glob("checkpoints/*/*")}
    with pytest.raises(ddpjob.Error, match=message):
        on_workers(2, training(tmp_path, 4, **changes))
    assert {file: file.read_bytes() for file in tmp_path.glob("checkpoints/*/*")} == before


def test_loading_a_checkpoint_never_runs_code_from_it(tmp_path):
    class Payload:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    on_one_worker(training(tmp_path, 2))
    folder = tmp_path / "checkpoints/step-2-a1"
    data, manifest = pickle.dumps(Payload(), protocol=2), json.loads((folder / "manifest.json").read_text())
    manifest["files"]["state.pt"] = {"size": len(data), "sha256": hashlib.sha256(data).hexdigest()}
    (folder / "state.pt").write_bytes(data)
    (folder / "manifest.json").write_text(json.dumps(manifest))
    for load in (lambda: on_one_worker(training(tmp_path, 4)), lambda: ddpjob.load_weights(folder)):
        with pytest.raises(ddpjob.Error, match="never runs code from a checkpoint"):
            load()
    assert not (tmp_path / "ran").exists()


def test_a_state_that_could_not_be_loaded_is_refused_when_it_is_registered(tmp_path):
    class History:
        def state_dict(self):
            return {"seen": [1, {"where": Path()}]}

        load_state_dict = None

    with pytest.raises(ddpjob.Error, match=r"registered history holds a PosixPath at 'seen.1.where'"):
        on_one_worker(lambda: ddpjob.init(output_dir=tmp_path).register("history", History()))


def test_non_finite_weights_never_replace_a_good_checkpoint(tmp_path):
    def diverge(run, model):
        if run.step == 2:
            run.unwrap(model)[3].bias.data.fill_(torch.inf)

    on_one_worker(training(tmp_path, 6, each_step=diverge, checkpoint_every_steps=1), DDPJOB_CHECKPOINT_KEEP=1)
    assert checkpoints(tmp_path) == ["step-2-a1"]
    assert (tmp_path / "train.log").read_text().count("3.bias is not finite at step 3") == 1


def test_a_snapshot_finds_every_nan_gradient_and_skips_only_state_that_the_weights_would_show():
    def found(make_optimizer, gradient=torch.nan, prepared=True, thorough=False, meddle=False):
        model = nn.Linear(1, 1, bias=False)
        optimizer = make_optimizer(model.parameters())
        model.weight.grad = torch.full((1, 1), gradient)
        optimizer.step()
        for value in optimizer.state[model.weight].values() if meddle else ():
            value.fill_(torch.nan)
        objects = {"optimizer 0": optimizer, **({"model 0": model} if prepared else {})}
        with torch.no_grad():
            return capture(Cursor(0, 1), objects).first_non_finite(thorough)

    for make in (lambda weights: torch.optim.SGD(weights, 0.0, momentum=0.9), torch.optim.Adam, torch.optim.AdamW):
        assert found(make) == found(make, gradient=torch.inf) == "weight"
        assert found(make, prepared=False).startswith("optimizer 0.state")
        assert found(make, gradient=1.0, meddle=True) is None
        assert found(make, gradient=1.0, meddle=True, thorough=True).startswith("optimizer 0.state")
    assert found(torch.optim.Adadelta, gradient=1.0, meddle=True).startswith("optimizer 0.state")


def test_a_buffer_that_no_checkpoint_holds_is_rank_0s_after_a_resume_too(tmp_path):
    def train():
        run = ddpjob.init(output_dir=tmp_path)
        model = small_model()
        model.register_buffer("unsaved", torch.tensor(run.rank), persistent=False)
        model, loader = run.prepare(model, DataLoader(X, 3))
        before_any_step = int(model.unsaved)
        for x in run.steps(loader, 2):
            run.backward(model(x).mean())
            model.zero_grad()
        return before_any_step

    assert on_workers(2, train) == on_workers(2, train) == [0, 0]


def test_a_volume_that_refuses_writes_is_reported_and_costs_no_checkpoint(tmp_path):
    def refuse_from_step_3(run, model):
        if run.step == 3:
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    def wide_model():
        return nn.Sequential(nn.Linear(4, 5000), nn.Linear(5000, 1))

    def train():
        cgroup.available_bytes = lambda: 0  # the size limit would hold for the slots too
        training(tmp_path, 6, wide_model, refuse_from_step_3, lambda *_: None, checkpoint_every_steps=2)()

    on_one_worker(train, DDPJOB_CHECKPOINT_KEEP=1)
    assert checkpoints(tmp_path) == ["step-2-a1"]
    assert "the checkpoint of step 6 could not be written" in (tmp_path / "train.log").read_text()


def test_without_room_for_snapshots_checkpoints_go_straight_to_the_volume(tmp_path):
    def cramped():
        cgroup.available_bytes = lambda: 0
        return training(tmp_path / "cramped", 3, Odd)()

    on_one_worker(cramped)
    on_one_worker(training(tmp_path / "roomy", 3, Odd))
    assert "Checkpoints go straight to the volume" in (tmp_path / "cramped/train.log").read_text()
    for name in ("model.safetensors", "optimizer.safetensors"):
        cramped_file, roomy_file = (tmp_path / run / "checkpoints/step-3-a1" / name for run in ("cramped", "roomy"))
        assert cramped_file.read_bytes() == roomy_file.read_bytes()


def test_a_checkpoint_of_format_1_still_resumes(tmp_path):
    """tests/stored holds what released versions wrote. Never regenerate it."""
    shutil.copytree(Path(__file__).parents[1] / "stored/format-1", tmp_path / "old")
    resumed = on_workers(2, training(tmp_path / "old", 6))[0]
    assert "resuming at step 3" in (tmp_path / "old/train.log").read_text()
    torch.testing.assert_close(resumed, on_workers(2, training(tmp_path / "new", 6))[0])


def test_synchronized_batch_norm_on_cpus_is_left_with_a_warning(tmp_path):
    def prepare():
        run = ddpjob.init(output_dir=tmp_path)
        return type(run.unwrap(run.prepare(nn.BatchNorm1d(2), sync_batch_norm=True)))

    assert on_workers(2, prepare) == [nn.BatchNorm1d] * 2
    assert "rank 1: synchronized batch norm needs GPUs" in (tmp_path / "train.log").read_text()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda run: run.export(nn.ReLU(), "model.h5"), "cannot tell the format of 'model.h5'"),
        (lambda run: run.export(nn.ReLU(), "model.onnx"), "Pass example="),
        (lambda run: run.export(nn.ReLU(), "/proc/none/model.pt"), "cannot export to /proc/none/model.pt"),
        (lambda run: run.save("../best"), "'../best' cannot name a checkpoint"),
        (lambda run: run.report(loss=torch.ones(2)), r"run.report\(loss=...\) got a tensor of shape \[2\]"),
        (lambda run: run.report(loss="0.1"), "got a str"),
        (lambda run: run.epochs(-1), "the number of epochs is -1"),
        (lambda run: run.prepare(run.prepare(nn.Linear(1, 1))), "wrapped in Prepared already"),
        (lambda run: run.prepare(DataLoader(X), accumulate=4), "Use global_batch_size"),
        (lambda run: ddpjob.init(), "was called before"),
    ],
)
def test_a_wrong_call_is_named(tmp_path, mistake, message):
    with pytest.raises(ddpjob.Error, match=message):
        on_one_worker(lambda: mistake(ddpjob.init(output_dir=tmp_path)))


def test_under_plain_python_an_error_shows_the_scripts_line_and_no_frame_of_ours(tmp_path):
    (tmp_path / "train.py").write_text("import ddpjob\nddpjob.init(precision='half')\n")
    printed = subprocess.run([sys.executable, "train.py"], cwd=tmp_path, capture_output=True, text=True).stderr
    assert printed.splitlines()[0].endswith('train.py", line 2, in <module>')
    assert printed.splitlines()[2:] == ["ddpjob.Error: precision='half' is unknown. Use one of fp32, bf16, fp16."]
