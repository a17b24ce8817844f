"""The shapes of loops under `ddpjob.protect`, and the objects that it restores."""

import collections
import contextlib
import copy
import json
import math
import multiprocessing.connection
import random
import shutil
import sys
import time
from pathlib import Path

import numpy
import pytest
import torch
from torch import nn

import ddpjob
from ddpjob.session.session import Session
from ddpjob.snapshots.relay import Part
from support.guarded import Training, assert_resumes_exactly, interrupt, log_of, run
from support.trainee import assert_same_bits
from support.workers import on_one_worker


def test_code_above_and_below_the_inner_loop_takes_effect_once(tmp_path):
    def script(training):
        scheduler = torch.optim.lr_scheduler.MultiStepLR(training.optimizer, [1, 2, 3], 0.5)
        seen = {"above": [], "below": []}
        guard = training.protect(scheduler, seen=seen)
        for epoch in guard(range(4)):
            scale = random.random() + len(seen["above"]) + guard.step
            seen["above"].append(epoch)
            with torch.no_grad():
                training.bare[0].bias.mul_(0.9)
            for group in training.optimizer.param_groups:
                group["lr"] *= 0.9
            for _ in guard(range(5)):
                training.step(torch.randn(4, 3) * scale)
            scheduler.step()
            seen["below"].append(epoch)
        return seen

    assert assert_resumes_exactly(script, tmp_path, 3, 5, 12, workers=2) == 8


def test_loops_nest_at_any_depth_and_follow_one_another(tmp_path):
    def script(training):
        guard = training.protect()
        if guard.step == 0:
            for _ in guard(range(2)):  # an evaluation that a resume leaves out
                torch.rand(1)
        for _ in guard(range(4)):
            training.step()
        training.bare[0].requires_grad_(False)
        for _ in guard(range(2)):
            for _ in guard(range(2)):
                scale = torch.rand(())
                for _ in guard(range(3)):
                    training.step(torch.randn(4, 3) * scale)
            for _ in guard(range(3)):
                training.step()

    assert assert_resumes_exactly(script, tmp_path, 2, 6, 11, 15, 20) == 2


def test_an_outer_loop_that_is_not_guarded_resumes_with_a_warning(tmp_path):
    def script(training):
        guard = training.protect()
        for _ in range(3):
            for _ in guard(range(4)):
                training.step()

    assert assert_resumes_exactly(script, tmp_path, 6, 9) == 3
    assert "is inside a loop that is not guarded" in log_of(tmp_path)


def test_with_only_the_epochs_guarded_a_fault_costs_an_epoch(tmp_path):
    def script(training):
        for _ in training.protect()(range(3)):
            for _ in range(4):
                training.step()

    assert assert_resumes_exactly(script, tmp_path, 6) == 8


def test_an_inner_loop_on_the_models_own_output_is_resumed_from_the_outer_item(tmp_path):
    def script(training):
        guard = training.protect()
        for _ in guard(range(3)):
            x = torch.randn(4, 3)
            if training.rank == 1:
                x = x * training.bare(x).detach()
            for _ in guard(range(4)):
                training.step(x)

    assert assert_resumes_exactly(script, tmp_path, 6, workers=2) == 8
    assert "the model runs above the loop" in log_of(tmp_path)


@pytest.mark.parametrize("clears", ["never", "to zeros", "every third step"])
def test_gradients_that_outlive_a_step_come_back(tmp_path, clears):
    def script(training):
        extra = nn.Parameter(torch.ones(3))
        training.optimizer.add_param_group({"params": [extra], "weight_decay": 0.1})
        for index in training.protect(extra)(range(12)):
            if clears == "to zeros" or (clears != "never" and index % 3 == 1):
                training.optimizer.zero_grad(set_to_none=False)
            training.backward(torch.randn(4, 3) * (extra if index < 3 else extra.detach()))
            training.optimizer.step()
            training.steps_done += 1

    assert_resumes_exactly(script, tmp_path, 5, 8)


Point = collections.namedtuple("Point", "tensor note")


class Stopper:
    def __init__(self):
        self.count, self.trace = 0, print


def test_containers_arrays_and_generators_are_restored_in_place(tmp_path):
    def script(training):
        recent, counts, stopper = collections.deque(maxlen=3), collections.Counter(), Stopper()
        mean, order, tags = torch.zeros(3), numpy.arange(5), set()
        chances = [torch.Generator().manual_seed(1), random.Random(2), numpy.random.default_rng(3)]
        state = {"recent": recent, "point": Point(mean, "a"), "by_name": collections.defaultdict(list)}
        average = torch.optim.swa_utils.AveragedModel(training.bare)
        guard = training.protect(state, counts, vars(stopper), order, tags, chances, [average], None)
        first = chances[1].random()
        for index in guard(range(10)):
            chances[2].shuffle(order)
            drawn = torch.rand((), generator=chances[0]).item() + chances[1].random() + order[0] + first
            recent.append(numpy.float32(drawn))
            state["last"] = Point(mean.clone(), index)
            counts[index % 3, "rest"] += 1
            stopper.count += 1
            tags.add(index % 7)
            state["by_name"][str(index % 2)].append((index, numpy.ones(2) * index, 2**70))
            mean += torch.randn(3)
            training.step(torch.randn(4, 3) * float(sum(recent)) + mean)
            average.update_parameters(training.bare)
        return repr([state, counts, stopper.count, order, sorted(tags), average.state_dict()])

    assert_resumes_exactly(script, tmp_path, 3, 7, workers=2)


@pytest.mark.parametrize("keep", [copy.deepcopy, lambda weights: weights], ids=["copied", "not copied"])
def test_the_best_weights_follow_the_model_only_if_they_did_before(tmp_path, keep):
    def script(training):
        best = {}
        for index in training.protect(best=best)(range(8)):
            training.step()
            if index == 2:
                best["weights"] = keep(training.bare.state_dict())
        training.bare.load_state_dict(best["weights"])

    assert_resumes_exactly(script, tmp_path, 5)


def epochs(count, stops_at=None):
    def script(training):
        guard = training.protect()
        for epoch in guard(range(count)):
            for _ in guard(range(3)):
                training.step()
                guard.report(epoch=epoch) if training.folder else None
            if epoch == stops_at:
                guard.save()
                break

    return script


@pytest.mark.parametrize("workers", [1, 2])
def test_a_finished_run_trains_no_more_unless_it_is_given_more_epochs(tmp_path, workers):
    [(_, finished, _), *_] = run(epochs(2), tmp_path, workers=workers)
    [(_, again, steps), *_] = run(epochs(2), tmp_path, workers=workers)
    assert steps == 0
    assert_same_bits(again, finished)
    assert assert_resumes_exactly(epochs(4), tmp_path, 7, workers=workers) == 5
    rows = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert [(row["step"], row["epoch"]) for row in rows] == [(step + 1, step // 3) for step in range(12)]


@pytest.mark.parametrize("workers", [1, 2])
def test_a_loop_that_was_left_stays_left(tmp_path, workers):
    [(_, stopped, _), *_] = run(epochs(9, stops_at=1), tmp_path, workers=workers)
    [(_, again, steps), *_] = run(epochs(9, stops_at=1), tmp_path, workers=workers)
    assert steps == 0
    assert_same_bits(again, stopped)


def test_a_named_checkpoint_has_the_weights_of_that_moment_and_starts_another_run(tmp_path):
    def script(training):
        guard = training.protect()
        for index in guard(range(6)):
            if index == 3:
                guard.save("best")
                saved = copy.deepcopy(training.bare.state_dict())
                assert_same_bits(ddpjob.load_weights(guard.output_dir / "checkpoints/best"), saved)
            training.step()
        return saved

    [(saved, _, _), _] = run(script, tmp_path / "first", workers=2)
    source = tmp_path / "first/checkpoints/best"
    for _, weights, _ in run(
        lambda training: training.protect() and None, tmp_path / "second", workers=2, DDPJOB_INIT_FROM=source
    ):
        assert_same_bits(weights, saved)


def test_a_named_checkpoint_on_one_ranks_own_decision_blocks_no_other(tmp_path):
    def script(training):
        guard = training.protect()
        for index in guard(range(4)):
            training.step()
            if index == training.rank:
                guard.save(f"rank-{training.rank}")

    run(script, tmp_path, workers=2)
    assert [path.name for path in tmp_path.glob("checkpoints/rank-*")] == ["rank-0"]


def test_the_last_checkpoint_waits_for_a_rank_that_is_late(tmp_path, monkeypatch):
    def script(training):
        guard = training.protect()
        for _ in guard(range(1)):
            training.step()
            time.sleep(training.rank)
        return ddpjob.load_weights(tmp_path)

    monkeypatch.setattr("ddpjob.session.set_saver._PARTS_SECONDS", 0.01)
    for loaded, weights, _ in run(script, tmp_path, workers=2):
        assert_same_bits(loaded, weights)


def test_a_commit_waits_for_a_slow_part_though_the_next_snapshot_is_planned_already(tmp_path, monkeypatch):
    send = multiprocessing.connection.Connection.send

    def send_parts_slowly(line, message):
        time.sleep(0.3 * isinstance(message, Part))
        send(line, message)

    def script(training):
        guard = training.protect()
        for _ in guard(range(4)):
            training.step()
            if guard.step == 2:
                guard.save()
            if guard.step == 2 and training.rank == 1:  # its own snapshot falls due once rank 0 has gone on
                time.sleep(0.3)
                Session.active._schedule.cadence.due_at = 0

    monkeypatch.setattr(multiprocessing.connection.Connection, "send", send_parts_slowly)
    run(script, tmp_path, workers=2)
    assert "has no checkpoint" not in log_of(tmp_path)
    assert list(tmp_path.glob("checkpoints/step-2-*"))


def test_rank_0_does_not_wait_for_parts_that_a_rank_far_ahead_has_sent_in_vain(tmp_path, monkeypatch):
    def script(training):
        training.model = training.bare  # no collective holds rank 1 back
        for index in training.protect()(range(9)):
            if index == 0 and training.rank == 0:
                time.sleep(0.5)
            if index == 7:
                torch.distributed.barrier()
            training.step()

    monkeypatch.setattr("ddpjob.session.set_saver._PARTS_SECONDS", math.inf)
    run(script, tmp_path, die_at=100, workers=2)  # it commits every step, and ends long before it would die
    assert list(tmp_path.glob("checkpoints/step-9-*"))


def test_ranks_that_leave_a_loop_in_different_ways_are_told_that_it_has_no_checkpoint(tmp_path):
    def script(training):
        for index in training.protect()(range(3)):
            training.step()
            if index == 2 and training.rank == 1:
                break
        torch.distributed.barrier()

    run(script, tmp_path, workers=2)
    assert "step 3 has no checkpoint, since not every rank got there" in log_of(tmp_path)


def test_a_script_that_exits_in_its_loop_has_not_finished(tmp_path):
    def script(training, exits_at=None):
        guard = training.protect()
        for index in guard(range(9)):
            training.step()
            if index in (3, 5) and exits_at:
                guard.save()
            if index == exits_at:
                sys.exit(75)

    def exiting(training):
        with contextlib.suppress(SystemExit):
            script(training, exits_at=5)

    run(exiting, tmp_path)
    assert assert_resumes_exactly(script, tmp_path) == 5


def test_steps_after_the_guarded_loop_are_not_saved_as_its_end(tmp_path):
    def script(training):
        guard = training.protect()
        for _ in guard(range(3)):
            training.step()
        training.step()
        guard.save() if training.folder else None

    run(script, tmp_path)
    assert "guard.save() does nothing here" in log_of(tmp_path)
    assert assert_resumes_exactly(script, tmp_path) == 1


def test_a_ddp_wrapper_around_several_protected_parts_keeps_its_order_of_sums(tmp_path):
    def script(training):
        whole, training.model = training.model, training.bare[0]
        guard, training.model = training.protect(training.bare[3]), whole
        for _ in guard(range(9)):
            training.step()

    assert_resumes_exactly(script, tmp_path, 5, workers=3)


def test_a_compiled_model_resumes(tmp_path):
    def script(training):
        training.model = torch.compile(training.model, backend="eager")
        training.optimizer.step = torch.compile(training.optimizer.step, backend="eager")
        epochs(3)(training)

    assert_resumes_exactly(script, tmp_path, 4)


def test_another_seed_is_admitted(tmp_path):
    def train():
        training = Training(tmp_path)
        torch.seed()
        epochs(2)(training)

    interrupt(epochs(2), tmp_path, 2)
    on_one_worker(train)
    assert "Call torch.manual_seed at the top of the script" in log_of(tmp_path)


def stored_script(training):
    """What wrote tests/stored/format-2, on 3 workers and up to step 25."""
    data, totals = torch.arange(90.0).view(30, 3).sin(), {"sum": 0.0}
    loader = torch.utils.data.DataLoader(data, 2, shuffle=True)
    guard = training.protect(totals=totals)
    for _ in guard(range(3)):
        for x in guard(loader):
            training.step(x)
            totals["sum"] += x[0, 0].item()
    return totals


def test_a_checkpoint_of_format_2_resumes(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "stored/format-2", tmp_path / "old")
    resumed, plain = run(stored_script, tmp_path / "old", workers=3), run(stored_script, None, workers=3)
    assert [steps for _, _, steps in resumed] == [20] * 3
    # Another processor may round differently than the one that wrote it.
    torch.testing.assert_close([each[:2] for each in resumed], [each[:2] for each in plain])


def test_after_a_resume_within_an_epoch_the_total_of_steps_stays_right(tmp_path):
    def script(training):
        guard = training.protect()
        for _ in guard(range(4)):
            for _ in guard(range(5)):
                with (tmp_path / "totals").open("a") as totals:
                    print(guard._session.counters.total_steps, file=totals)
                training.step()
                guard.save()

    interrupt(script, tmp_path, 7)
    run(script, tmp_path)
    assert set((tmp_path / "totals").read_text().split()) - {"0"} == {"20"}
