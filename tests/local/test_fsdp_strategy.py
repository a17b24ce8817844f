"""`init(strategy="fsdp")` against one plain process."""

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, TensorDataset

import ddpjob
from ddpjob.frontends.loop.fsdp import first_weights, units
from ddpjob.session.shards import saver
from support.guarded import log_of
from support.sharded import assert_close, lay_out, whole_state
from support.trainee import assert_same_bits
from support.waiting import wait_for
from support.workers import Killed, die, on_workers

X = torch.randn(58, 5, generator=torch.Generator().manual_seed(1))
DATA = TensorDataset(X, X.sum(1, keepdim=True).sin())
BATCH = 24


@pytest.fixture(autouse=True)
def every_layer_is_a_unit(monkeypatch):
    monkeypatch.setattr(units, "LEAST_LEAF_VALUES", 0)


class Net(nn.Module):
    """No size divides by 2, 3 or 4, some ranks have no row of the last layer, and two layers share a weight."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.first, self.again = nn.Linear(5, 7), nn.Linear(5, 7)
        self.again.weight = self.first.weight
        self.layers = nn.ModuleList([nn.Linear(7, 11), nn.Dropout(dropout), nn.Linear(11, 7), nn.LayerNorm(7)])
        self.head = nn.Linear(7, 1)

    def forward(self, x):
        x = self.first(x) + self.again(x).sin()
        for layer in self.layers:
            x = layer(x).tanh()
        return self.head(x)


def build(**options):
    torch.manual_seed(0)
    return Net(**options)


def optimizer_for(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.9)


def loss_of(model, x, y, by_weight):
    """With `by_weight`, a mean over some of the samples, of which a small batch may have none."""
    counted = x[:, 0] > 0.5 if by_weight else torch.ones(len(x), dtype=torch.bool)
    return ((model(x) - y).square()[:, 0] * counted).sum() / counted.sum(), counted.sum() if by_weight else None


def plain(epochs, by_weight=False):
    model, norms = build(), []
    optimizer, scheduler = optimizer_for(model)
    for _ in range(epochs):
        for x, y in DataLoader(DATA, BATCH):
            optimizer.zero_grad()
            loss_of(model, x, y, by_weight)[0].backward()
            norms.append(float(nn.utils.clip_grad_norm_(model.parameters(), 0.3)))
            optimizer.step()
            scheduler.step()
    return model.state_dict(), norms


def train(folder, workers, epochs, by_weight=False, make=build, after=lambda *_: None, environment=(), **options):
    def script():
        run, norms = ddpjob.init(output_dir=folder, **{"strategy": "fsdp", **options}), []
        model = make()
        parameters = list(model.parameters())
        model, optimizer, scheduler, loader = run.prepare(
            model, *optimizer_for(model), DataLoader(DATA, 2), global_batch_size=BATCH
        )
        for _ in run.epochs(epochs):
            for x, y in loader:
                optimizer.zero_grad()
                loss, weight = loss_of(model, x, y, by_weight)
                run.backward(loss, weight=weight)
                norms += [float(run.clip_grad_norm_(parameters, 0.3))] * run.stepped
                optimizer.step()
                scheduler.step()
                after(run, model)
        return whole_state(model), norms

    return on_workers(workers, script, **dict(environment))[0]


@pytest.mark.parametrize("by_weight", [False, True])
def test_resized_from_4_to_2_to_3_it_agrees_with_one_process(tmp_path, by_weight):
    for epochs, workers in enumerate((4, 2, 3), 1):
        weights, norms = train(tmp_path, workers, epochs, by_weight)
    expected, expected_norms = plain(3, by_weight)
    assert_close(weights, expected)
    assert norms == pytest.approx(expected_norms[6:], abs=1e-5)
    assert max(expected_norms) > 0.3  # so the clipping has had an effect
    assert_same_bits(ddpjob.load_weights(tmp_path), weights)


def test_ddp_and_fsdp_open_each_others_checkpoints(tmp_path):
    for epochs, strategy in enumerate(("ddp", "fsdp", "ddp"), 1):
        weights, norms = train(tmp_path, 2, epochs, strategy=strategy)
        assert len(norms) == 3
    assert_close(weights, plain(3)[0])


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_killed_run_ends_in_the_same_bits(tmp_path, precision):
    def dies(run, model):
        if run.step == 4:
            wait_for(lambda: list(tmp_path.glob("out/checkpoints/step-4-*")), "the checkpoint")
            die()

    options = {"make": lambda: build(dropout=0.2), "precision": precision}
    with pytest.raises(Killed):
        train(tmp_path / "out", 3, 3, after=dies, checkpoint_every_steps=1, **options)
    weights, norms = train(tmp_path / "out", 3, 3, **options)
    assert len(norms) == 5
    assert_same_bits(weights, train(tmp_path / "unbroken", 3, 3, **options)[0])
    assert "may differ" not in log_of(tmp_path / "out")


def test_bf16_computes_in_half_precision_and_keeps_full_weights(tmp_path):
    weights, _ = train(tmp_path, 2, 1, precision="bf16")
    distance = max(float((weights[key] - each).abs().max()) for key, each in plain(1)[0].items())
    assert 1e-5 < distance < 0.03
    assert {each.dtype for each in weights.values()} == {torch.float32}


def on_meta(make=Net):
    with torch.device("meta"):
        return make()


def test_a_model_on_the_meta_device_starts_the_same_at_any_size_and_is_never_whole(tmp_path, monkeypatch):
    initialize = first_weights.Twin._initialize

    def watched(twin, module):
        assert any(each.is_meta for each in twin._twin.parameters())
        initialize(twin, module)

    monkeypatch.setattr(first_weights.Twin, "_initialize", watched)
    first, second = (train(tmp_path / str(workers), workers, 0, make=on_meta)[0] for workers in (1, 3))
    assert_same_bits(first, second)
    assert torch.equal(first["first.weight"], first["again.weight"])
    assert 0.15 < first["layers.0.weight"].std() < 0.3
    assert torch.equal(first["layers.3.weight"], torch.ones(7))
    train(tmp_path / "out", 2, 1, make=on_meta)
    assert_close(train(tmp_path / "out", 3, 2, make=on_meta)[0], train(tmp_path / "unbroken", 2, 2, make=on_meta)[0])


def test_a_model_on_the_meta_device_starts_from_an_export(tmp_path):
    safetensors.torch.save_file(
        {key: each.clone() for key, each in build().state_dict().items()}, tmp_path / "a.safetensors"
    )
    environment = {"DDPJOB_INIT_FROM": tmp_path / "a.safetensors"}
    assert_close(train(tmp_path / "out", 3, 1, make=on_meta, environment=environment)[0], plain(1)[0])


def test_a_weight_that_nothing_initializes_is_named(tmp_path):
    def make():
        model = Net()
        model.scale = nn.Parameter(torch.ones(3))
        return model

    with pytest.raises(ddpjob.Error, match="nothing gives scale its values"):
        train(tmp_path, 2, 1, make=lambda: on_meta(make))


def test_evaluation_with_uneven_batches_export_and_a_named_checkpoint(tmp_path):
    def after(run, model):
        if not run.every(2):
            return
        for samples in (1, 7):  # some ranks get no batch, or one less
            loader = run.prepare(DataLoader(X[:samples], 2), train=False)
            with torch.no_grad():
                outputs = run.gather(*[model(x) for x in loader])
            whole = build()
            whole.load_state_dict(whole_state(model))
            assert outputs.sum().item() == pytest.approx(whole(X[:samples]).sum().item(), abs=1e-5)
        run.save("best")
        exported = safetensors.torch.load_file(run.export(model, "model.safetensors"))
        assert_same_bits(exported, whole_state(model))
        assert_same_bits(torch.load(run.export(model, "model.pt")), exported)

    assert_close(train(tmp_path, 3, 1, after=after)[0], plain(1)[0])
    assert_same_bits(
        ddpjob.load_weights(tmp_path / "checkpoints/best"), ddpjob.load_weights(tmp_path / "model.safetensors")
    )


def test_a_break_a_save_and_loading_whole_weights(tmp_path):
    def script():
        run = ddpjob.init(output_dir=tmp_path, strategy="fsdp")
        model, loader = run.prepare(fully_shard(build()), DataLoader(DATA, 4))
        optimizer = run.prepare(torch.optim.Adagrad(model.parameters()))
        for x, y in run.steps(loader, 9):
            run.backward(loss_of(model, x, y, False)[0])
            optimizer.step()
            if run.step == 2:
                break
        run.save()
        trained = whole_state(model)
        assert_same_bits(ddpjob.load_weights(tmp_path / "checkpoints/step-3-a1"), trained)
        model.load_state_dict(build().state_dict())
        assert_same_bits(whole_state(model), build().state_dict())

    on_workers(2, script)


class Choosing(nn.Module):
    def __init__(self, in_units):
        super().__init__()
        self.norm = nn.BatchNorm1d(5)
        self.heads = (
            nn.ModuleList([nn.Linear(5, 5), nn.Linear(5, 5)])
            if in_units
            else nn.ParameterList([torch.rand(5), torch.rand(5)])
        )

    def forward(self, x, choice):
        head, x = self.heads[choice], self.norm(x)[None]
        return head(x).relu_() if callable(head) else head * x  # in place, on a view


@pytest.mark.parametrize("in_units", [True, False])
def test_ranks_may_go_different_ways_in_an_evaluation_and_not_in_training(tmp_path, in_units):
    def script():
        run, model = ddpjob.init(output_dir=tmp_path, strategy="fsdp", checkpoint_every_steps=1), Choosing(in_units)
        model, optimizer = run.prepare(model, torch.optim.SGD(model.parameters()))
        for epoch in run.epochs(2):
            run.backward(model.train()(X[run.rank :: 2], run.rank * epoch).sum())
            optimizer.step()
            with torch.no_grad():
                found = [model.eval()(X, run.rank) for _ in run.prepare(DataLoader(range(3)), train=False)]
            whole = Choosing(in_units).eval()
            whole.load_state_dict(run.gather(whole_state(model))[0])
            torch.testing.assert_close(found[0], whole(X, run.rank))

    with pytest.raises(ddpjob.Error, match="called different layers, or used different parameters, in a step up to 2"):
        on_workers(2, script)
    assert not list(tmp_path.glob("checkpoints/step-2-*"))


def test_generate_over_uneven_batches_gives_what_the_whole_model_does(tmp_path):
    import transformers

    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=16, decoder_start_token_id=0, **sizes)
    whole, prompts = transformers.T5ForConditionalGeneration(config).eval(), torch.randint(2, 16, (3, 4))

    def generate(model, batches):
        options = {"output_logits": True, "return_dict_in_generate": True}
        return [model.generate(each, max_new_tokens=int(each[0, 0]) % 3 + 1, **options).logits[-1] for each in batches]

    def script():
        run = ddpjob.init(output_dir=tmp_path, strategy="fsdp")
        return run.gather(*generate(run.prepare(whole), run.prepare(DataLoader(prompts), train=False))).sum(0)

    torch.testing.assert_close(on_workers(2, script)[0], torch.cat(generate(whole, DataLoader(prompts))).sum(0))


def test_a_model_on_the_meta_device_gets_its_init_weights_and_a_lost_value_is_named(tmp_path):
    class Own(Net):
        def __init__(self):
            super().__init__()
            nn.init.constant_(self.head.bias, -4.0)

        def init_weights(self):
            nn.init.constant_(self.layers[0].bias, 2.0)

    assert torch.equal(train(tmp_path, 2, 0, make=lambda: on_meta(Own))[0]["layers.0.bias"], torch.full([11], 2.0))
    assert "So check head.bias, which" in log_of(tmp_path)


def bare_backward(run, model, optimizer):
    model(X).sum().backward()
    optimizer.step()


def own_rate(run, model, optimizer):
    optimizer.param_groups[0]["lr"] = 0.1 * run.rank
    run.backward(model(X).sum())
    optimizer.step()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (bare_backward, r"Call run\.backward\(loss\)"),
        (own_rate, r"param_groups\.0\.lr of optimizer 0 differs between rank 0 and rank 1"),
        (lambda run, model, _: run.export(model, "model.onnx", X), "cannot trace a sharded model"),
        (lambda run, model, _: run.export(model, "a.safetensors") if run.is_main else dist.barrier(), "on every rank"),
        (
            lambda run, *_: run.prepare(lay_out(nn.Sequential(*[nn.Linear(4, 4) for _ in range(3)]), "tp")),
            "ddpjob.protect",
        ),
        (lambda run, *_: run.prepare(nn.ParameterList([torch.tensor(1.0)])), r"Give it the shape \[1\]"),
    ],
)
def test_what_would_go_wrong_is_refused_with_the_fix(tmp_path, monkeypatch, body, message):
    monkeypatch.setattr(saver, "CALL_SECONDS", 0.5)

    def script():
        run, model = ddpjob.init(output_dir=tmp_path, strategy="fsdp"), build()
        model, optimizer = run.prepare(model, optimizer_for(model)[0])
        for _ in run.epochs(1):
            body(run, model, optimizer)

    with pytest.raises(ddpjob.Error, match=message):
        on_workers(2, script)


def test_another_strategy_names_fsdp_for_a_model_on_the_meta_device(tmp_path):
    with pytest.raises(ddpjob.Error, match=r"ddpjob\.init\(strategy='fsdp'\)"):
        train(tmp_path, 1, 1, make=on_meta, strategy="ddp")
