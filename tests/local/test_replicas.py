"""Replicas that differ are found before anything stores them, and those that may differ resume exactly."""

import copy
import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader

import ddpjob
from ddpjob.linux import cgroup
from ddpjob.session import replicas, set_saver
from ddpjob.session.session import Session
from ddpjob.snapshots.peers import Peers
from ddpjob.snapshots.relay import Part
from ddpjob.state.keys import FIRST_MODEL
from ddpjob.state.replica_digests import digests_of
from support.local import write_script
from support.trainee import assert_same_bits
from support.waiting import wait_for
from support.workers import Killed, die, on_workers

X = torch.randn(48, 4, generator=torch.Generator().manual_seed(0))
BATCH = 6


def network():
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def loss_of(model, x):
    return mse_loss(model(x), x[:, :1].sin())


def step(model, optimizer, x):
    loss = loss_of(model, x)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


def plain(steps):
    model = network()
    optimizer = sgd(model)
    for x in itertools.islice(itertools.cycle(X.split(BATCH)), steps):
        step(model, optimizer, x)
    return model.state_dict()


def flip(tensor, bit=22):
    """By default a high one, so that a comparison with plain PyTorch would show it."""
    tensor.data.view(-1).view(torch.int32)[1] ^= 1 << bit


def training(folder, each_step, steps=8, buffers=False, cramped=False, after=None, **options):
    """`each_step` gets the number of the step that has just been made, and returns True for a `break`."""

    def train():
        if cramped:
            cgroup.available_bytes = lambda: 0
        run = ddpjob.init(output_dir=folder, **options)
        bare = network()
        if buffers:
            bare.register_buffer("own", torch.zeros(1), persistent=False)
        model, optimizer, loader = run.prepare(
            bare, sgd(bare), DataLoader(X, BATCH // run.world_size), ddp_kwargs={"broadcast_buffers": not buffers}
        )
        for x in run.steps(loader, steps):
            step(model, optimizer, x)
            if each_step(run, run.step + 1, bare, optimizer):
                break
        return after(run) if after else bare.state_dict()

    return train


def stored(folder):
    """The step of each checkpoint, by its name. Each must hold what plain PyTorch has at that step."""
    steps = {}
    for state in folder.glob("checkpoints/[!.]*/state.pt"):
        steps[state.parent.name] = torch.load(state, weights_only=True)["cursor"]["step"]
        torch.testing.assert_close(ddpjob.load_weights(state.parent), plain(steps[state.parent.name]))
    return steps


def let_the_others_pass(run, number):
    """Rank 0 stays in its step until rank 1 is in the next one."""
    store = dist.distributed_c10d._get_default_store()
    if run.is_main:
        store.wait([f"passed {number}"])
    elif run.rank == 1:

        def tell(*_):
            store.set(f"passed {number}", "")
            hook.remove()

        hook = nn.modules.module.register_module_forward_pre_hook(tell)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_any_one_bit_changes_a_digest_and_the_layout_does_not(dtype):
    model = nn.Linear(37, 41, bias=False, dtype=dtype)
    first, data = digests_of({FIRST_MODEL: model}), model.weight.data.view(-1).view(torch.uint8)
    for index, bit in itertools.product([*range(0, len(data), 211), len(data) - 1], range(8)):
        data[index] ^= 1 << bit
        assert digests_of({FIRST_MODEL: model}) != first
        data[index] ^= 1 << bit
    values = model.weight.data
    for same in (values.t().contiguous().t(), torch.cat([values.new_zeros(1), values.view(-1)])[1:].view_as(values)):
        model.weight.data = same
        assert digests_of({FIRST_MODEL: model}) == first


@pytest.mark.parametrize(("workers", "rank", "bit"), [(2, 1, 0), (3, 0, 22)])
def test_a_flipped_bit_is_found_by_the_next_commit_and_the_resume_is_right(tmp_path, workers, rank, bit):
    def damage(run, number, model, _):
        if (number, run.rank) == (6, rank):
            flip(model[2].weight, bit)

    ranks = "rank 0 and rank 1" if workers == 2 else "rank 1 and rank 0"
    with pytest.raises(ddpjob.Error, match=f"at step 6: 2.weight of model 0 differs between {ranks}. No checkpoint"):
        on_workers(workers, training(tmp_path, damage, checkpoint_every_steps=2))
    assert max(stored(tmp_path).values()) in (2, 4)  # that of step 4 may have been under way
    for weights in on_workers(workers, training(tmp_path, lambda *_: False)):
        torch.testing.assert_close(weights, plain(8))


def test_a_flipped_bit_in_an_optimizer_is_found_at_the_loops_end(tmp_path):
    def damage(run, number, model, optimizer):
        if number == 8 and run.is_main:
            flip(optimizer.state[model[0].bias]["momentum_buffer"])

    with pytest.raises(ddpjob.Error, match=r"at step 8: state.1.momentum_buffer of optimizer 0 differs"):
        on_workers(2, training(tmp_path, damage))
    assert stored(tmp_path) == {}


def test_a_difference_at_the_first_step_is_found_long_before_a_commit_and_so_after_a_resume(tmp_path):
    def decay_on_rank_0(run, _, model, __):
        if run.is_main:
            model[0].bias.data.mul_(0.5)

    for first_step in (1, 5):
        with pytest.raises(ddpjob.Error, match=f"at step {first_step}: 0.bias of model 0"):
            on_workers(2, training(tmp_path, decay_on_rank_0, steps=10**6))
        on_workers(2, training(tmp_path, lambda *_: False, steps=4))


@pytest.mark.parametrize("is_damaged", [False, True])
@pytest.mark.parametrize(
    "form",
    ["all ranks", "rank 0", "rank 0, no slots", "rank 0, own buffers", "break", "break, own buffers", "after a break"],
)
def test_a_save_holds_the_state_of_its_step_and_never_a_flipped_bit(tmp_path, form, is_damaged):
    def each_step(run, number, model, _):
        if number != 5:
            return False
        if is_damaged and run.is_main:
            flip(model[0].weight)
        if form.startswith("rank 0"):
            let_the_others_pass(run, number)
        if form == "all ranks" or (run.is_main and form != "after a break"):
            run.save("best")
            run.save()
        return "break" in form

    def after(run):
        if run.is_main and form == "after a break":
            run.save("best")
            run.save()
        elif run.is_main and is_damaged:
            run.save("last")  # a `break` cannot raise

    train = training(tmp_path, each_step, buffers="buffers" in form, cramped="no slots" in form, after=after)
    if is_damaged:
        with pytest.raises(ddpjob.Error, match=r"0\.weight of model 0 differs"):
            on_workers(2, train)
        assert stored(tmp_path) == {}
    else:
        on_workers(2, train)
        # A commit that needs every rank's part comes at the first step that none has passed.
        commit = 6 if form == "rank 0, own buffers" else 5
        assert stored(tmp_path).items() >= {("best", 5), (f"step-{commit}-a1", commit)}


def test_a_save_by_rank_0_above_the_inner_loop_is_not_compared_with_ranks_that_are_not_there_yet(tmp_path):
    def train():
        run = ddpjob.init(output_dir=tmp_path)
        model = network()
        model, optimizer, loader = run.prepare(model, sgd(model), DataLoader(X, BATCH // 2))
        for epoch in run.epochs(6):
            optimizer.param_groups[0]["epoch"] = epoch
            if run.is_main:
                run.save("top")
            for x in loader:
                step(model, optimizer, x)

    on_workers(2, train)
    assert stored(tmp_path) == {"top": 40, "step-48-a1": 48}


def test_a_commit_that_needs_no_parts_does_not_wait_for_those_of_a_rank_that_dies(tmp_path, monkeypatch):
    def each_step(run, number, *_):
        if number == 5 and run.is_main:
            assert Session.active._saver._open is None
            wait_for(lambda: stored(tmp_path), "the commit")
            die()

    send = Peers.send
    monkeypatch.setattr(Peers, "send", lambda self, message: isinstance(message, Part) or send(self, message))
    with pytest.raises(Killed):
        on_workers(2, training(tmp_path, each_step, checkpoint_every_steps=4))
    assert stored(tmp_path) == {"step-4-a1": 4}


@pytest.mark.parametrize("comes", [True, False])
def test_the_state_at_a_break_waits_for_a_late_rank_and_is_not_lost_in_silence(tmp_path, monkeypatch, comes):
    def each_step(run, number, *_):
        Session.active._keeper.outlives_worker = True  # as under an agent
        if number == 5 and not run.is_main:
            wait_for((tmp_path / "settles" if comes else tmp_path / "settled").exists, "rank 0")
        return number == 5

    def after(run):
        if run.is_main:
            (tmp_path / "settles").touch()
            Session.active._saver.settle()
            (tmp_path / "settled").touch()
            Session.active._keeper.commit_provisional()

    monkeypatch.setattr(set_saver, "_PARTS_SECONDS" if comes else "_REQUEST_SECONDS", 0)
    on_workers(2, training(tmp_path, each_step, after=after))
    assert stored(tmp_path) == ({"step-5-a1": 5} if comes else {})
    assert ("a checkpoint was left out" in (tmp_path / "train.log").read_text()) != comes


FLIPS = """
import os, signal, sys, time, ddpjob, torch
from ddpjob.session.session import Session

run = ddpjob.init()
torch.manual_seed(1)
bare = torch.nn.Linear(4, 1)
optimizer, loader = torch.optim.SGD(bare.parameters(), 0.0), torch.utils.data.DataLoader(torch.ones(8, 4))
model, optimizer, loader = run.prepare(bare, optimizer, loader)
for x in run.steps(loader, 9):
    run.backward(model(x).sum())
    optimizer.step()
    Session.active._schedule.cadence.due_at = 0 if run.is_main and sys.argv[1] == "snapshots" else float("inf")
    if run.step == 5 and run.is_main:
        bare.weight.data.view(torch.int32)[0, 0] ^= 1
    if run.step == 5 and sys.argv[1] == "break":
        break
"""


@pytest.mark.parametrize("form", ["snapshots", "break"])
def test_a_job_fails_at_once_and_its_agent_commits_no_snapshot_with_the_flipped_bit(start, tmp_path, form):
    run = start(script=write_script(tmp_path, FLIPS), args=[form], workersPerNode=2)
    status = run.fails()
    assert (status["reason"], status["restarts"]) == ("FatalError", 0)
    assert "weight of model 0 differs between rank 0 and rank 1" in status["message"]
    folders = list(run.output.glob("checkpoints/step-*"))
    assert folders or form == "break"
    torch.manual_seed(1)
    first = nn.Linear(4, 1).state_dict()
    for folder in folders:
        assert_same_bits(ddpjob.load_weights(folder), first)


def with_plateau(model):
    optimizer = sgd(model)
    return optimizer, torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.5)


def test_a_plateau_rule_on_the_local_loss_is_refused_and_the_advice_gives_the_plain_result(tmp_path):
    def train(gathers):
        run = ddpjob.init(output_dir=tmp_path)
        bare = network()
        model, optimizer, scheduler, loader = run.prepare(bare, *with_plateau(bare), DataLoader(X, BATCH // 2))
        for _ in run.epochs(4):
            for x in loader:
                loss = step(model, optimizer, x)
            scheduler.step(run.gather(loss).mean() if gathers else loss)
        return bare.state_dict()

    with pytest.raises(ddpjob.Error, match=r"best of scheduler 0.*scheduler.step\(run.gather\(loss\).mean\(\)\)"):
        on_workers(2, lambda: train(gathers=False))
    model = network()
    optimizer, scheduler = with_plateau(model)
    for _ in range(4):
        scheduler.step([step(model, optimizer, x) for x in X.split(BATCH)][-1])
    assert optimizer.param_groups[0]["lr"] < 0.1
    torch.testing.assert_close(on_workers(2, lambda: train(gathers=True))[1], model.state_dict())


def test_a_learning_rate_that_one_rank_sets_is_refused(tmp_path):
    def lower(run, number, _, optimizer):
        if number == 4 and run.is_main:
            optimizer.param_groups[0]["lr"] = 0.01

    with pytest.raises(ddpjob.Error, match=r"0.weight of model 0 .* and so does param_groups.0.lr of optimizer 0"):
        on_workers(2, training(tmp_path, lower))


class Total:
    value = 0

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


@pytest.mark.parametrize("saves", ["at the end", "every step", "on rank 0"])
def test_a_registered_object_and_an_average_that_only_rank_0_updates_are_no_mistake(tmp_path, saves):
    def train(steps):
        run = ddpjob.init(output_dir=tmp_path, checkpoint_every_steps=int(saves == "every step"))
        bare, total = network(), Total()
        average = copy.deepcopy(bare)
        model, _, optimizer, loader = run.prepare(bare, average, sgd(bare), DataLoader(X, BATCH // 2))
        run.register("total", total)
        for x in run.steps(loader, steps):
            step(model, optimizer, x)
            if run.step >= 4:
                total.value += 1 + 10 * run.rank
            if run.step == 4 and saves == "on rank 0" and steps > 5:
                let_the_others_pass(run, 5)
            if run.is_main:
                average[0].bias.data.lerp_(bare[0].bias.data, 0.1)
                if run.step == 4 and saves == "on rank 0":
                    run.save()
        return total.value, Session.active.inexact, bare.state_dict()

    on_workers(2, lambda: train(7))
    results = on_workers(2, lambda: train(9))
    assert [each[:2] for each in results] == [(5, None), (55, None)]
    torch.testing.assert_close(results[0][2], plain(9))
    assert "WARNING" not in (tmp_path / "train.log").read_text()


def test_a_planned_stop_keeps_its_step_where_a_late_rank_first_changes_a_registered_object(tmp_path, monkeypatch):
    def train(stops):
        run, bare, total = ddpjob.init(output_dir=tmp_path), network(), Total()
        model, optimizer, loader = run.prepare(bare, sgd(bare), DataLoader(X, BATCH // 2))
        run.register("total", total)
        for x in run.steps(loader, 8):
            step(model, optimizer, x)
            if run.step == 4:
                total.value += 1 + run.rank
                Session.active.counters.pause_wanted = stops
        return total.value

    def pause(self, *_, **__):
        self._keeper.wait_for_commits()
        dist.barrier()
        die()

    monkeypatch.setattr(set_saver, "_PARTS_SECONDS", 0)  # so one rank is always late
    monkeypatch.setattr(set_saver.SetSaver, "_pause", pause)
    with pytest.raises(Killed):
        on_workers(2, lambda: train(stops=True))
    assert stored(tmp_path) == {"step-5-a1": 5}
    monkeypatch.undo()
    assert on_workers(2, lambda: train(stops=False)) == [1, 2]


def average(parameters):
    for each in parameters:
        dist.all_reduce(each.data)
        each.data /= 2


def local_sgd(folder, warm_up, dies_at=None):
    """Both ranks have the same batches up to `warm_up`, and average their weights at every fourth step."""

    def train():
        dist.init_process_group("gloo")
        rank, model = dist.get_rank(), network()
        optimizer = sgd(model)
        guard = ddpjob.protect(model, optimizer, output_dir=folder)
        for index in guard(range(14)):
            if index == dies_at:
                wait_for(lambda: list(folder.glob("checkpoints/step-8-*")), "the commit")
                die()
            step(model, optimizer, X.split(3)[(index + 7 * rank * (index >= warm_up)) % 16])
            if index % 4 == 3:
                average(model.parameters())
        return model.state_dict(), Session.active.inexact

    return train


def plain_local_sgd(warm_up):
    models = [network(), network()]
    optimizers = list(map(sgd, models))
    for index in range(14):
        for rank in (0, 1):
            step(models[rank], optimizers[rank], X.split(3)[(index + 7 * rank * (index >= warm_up)) % 16])
        for first, second in zip(*(each.parameters() for each in models), strict=True) if index % 4 == 3 else ():
            first.data.copy_(second.data.copy_((first + second) / 2))
    return [each.state_dict() for each in models]


@pytest.mark.parametrize("warm_up", [0, 5], ids=["weights differ", "at the commit only momentum differs"])
def test_under_protect_local_sgd_gets_a_warning_and_resumes_to_the_same_bits(tmp_path, warm_up):
    with pytest.raises(Killed):
        on_workers(2, local_sgd(tmp_path, warm_up, dies_at=11), DDPJOB_CHECKPOINT_EVERY_STEPS=8)
    for _ in ("the resume", "a start after the end"):
        results = on_workers(2, local_sgd(tmp_path, warm_up))
        for (weights, inexact), expected in zip(results, plain_local_sgd(warm_up), strict=True):
            assert_same_bits(weights, expected)
            assert inexact is None
    log = (tmp_path / "train.log").read_text()
    assert "resuming at step 8" in log
    assert log.count("Each rank's own is saved from now on") == 1


def test_replicas_that_are_too_large_to_keep_per_rank_are_admitted(tmp_path, monkeypatch):
    monkeypatch.setattr(replicas, "MAX_APART_BYTES", 100)
    for _, inexact in on_workers(2, local_sgd(tmp_path, warm_up=0)):
        assert "is too large to keep for each rank" in inexact
    assert list(tmp_path.glob("checkpoints/step-14-*"))
