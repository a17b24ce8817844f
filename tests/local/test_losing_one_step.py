"""Marks and rescues, copies that the ranks divide or run beside the step, and slots that no step waits for."""

import os
import re
import runpy
import sys

import pytest
import torch

import ddpjob
from support import frameworks
from support.local import TRAINEE, write_script
from support.protected import PROTECTED, results_in, without_protect
from support.trainee import SCRIPTS, assert_same_bits
from support.workers import on_workers

EDITS = PROTECTED / "edits.py"


def killed(start, kills, *arguments, workers=2, nodes=1, **options):
    """Each kill is a rank, and the number of steps that its attempt finishes."""
    args = [*(f"--kill={rank},{steps}" for rank, steps in kills), *arguments]
    size = {"nodes": nodes, "workersPerNode": workers // nodes}
    run = start(script=SCRIPTS / "mid_step.py", args=args, failurePolicy={"maxRestarts": 9}, **size, **options)
    status = run.succeeds()
    assert (status["restarts"], status["protection"]) == (len(kills), "Exact"), run.describe()
    assert "WARNING" not in run.printed
    return run


def steps_after(words, run):
    return [int(step) for step in re.findall(rf"{words} step (\d+)", (run.output / "train.log").read_text())]


def plain(folder, script, *arguments, workers=2):
    (folder / "plain.py").write_text(without_protect(script))

    def train():
        os.chdir(folder)
        sys.argv = ["plain.py", *arguments]
        # Freeing a process group can deadlock with gloo's threads, so the script's variables stay.
        train.variables = runpy.run_path("plain.py", run_name="__main__")

    on_workers(workers, train, RESULTS=folder)
    return results_in(folder, workers)


def copies_of(run, rank):
    lines = (run.output / f"copied-{rank}.log").read_text().splitlines()
    return [(int(size), thread) for size, thread in map(str.split, lines) if int(size)]


@pytest.mark.parametrize(("workers", "nodes"), [(3, 1), pytest.param(4, 2, marks=pytest.mark.soak)])
def test_a_protected_loop_resumes_at_the_step_that_was_hit(start, tmp_path, workers, nodes):
    arguments = PROTECTED / "epochs.py", "--batch-norm"
    run = killed(start, [(0, 7), (1, 22), (workers - 1, 6)], *arguments, workers=workers, nodes=nodes)
    assert steps_after("has rescued", run) == steps_after("resuming at", run) == [7, 29, 35]
    assert_same_bits(results_in(run.output, workers), plain(tmp_path, *arguments, workers=workers))


def test_a_run_on_two_nodes_resumes_at_the_step_that_was_hit(start, undisturbed):
    run = killed(start, [(0, 9), (1, 8)], TRAINEE, nodes=2)
    assert steps_after("has rescued", run) == [9, 17]
    assert_same_bits(run.weights(), undisturbed().weights())
    assert [line["step"] for line in run.history()] == [line["step"] for line in undisturbed().history()]


@pytest.mark.parametrize("name", ["with_trainer", pytest.param("with_lightning", marks=pytest.mark.soak)])
def test_a_frameworks_script_resumes_at_the_step_that_was_hit(start, tmp_path, name):
    script = frameworks.FRAMEWORKS / f"{name}.py"
    run = killed(start, [(0, 7), (1, 6)], script, env=frameworks.OFFLINE)
    assert steps_after("has rescued", run) == [7, 13]
    unbroken = frameworks.Attempts(tmp_path / "plain", script, is_protected=False)
    unbroken.run()
    frameworks.assert_same(frameworks.results_in(run.output), frameworks.results_in(unbroken.output))


def test_a_step_is_not_rescued_if_the_survivor_lacks_its_state(start, tmp_path):
    # Each attempt that is not rescued goes back to its first snapshot, which is one step after its start.
    edits = "8:data", "13:value", "29:rank-0"
    run = killed(start, [(0, 8), (0, 12), (1, 16), (0, 12)], EDITS, *edits)
    assert steps_after("resuming at", run) == [1, 2, 18, 19]
    assert steps_after("has rescued", run) == [18]
    assert_same_bits(results_in(run.output), plain(tmp_path, EDITS, *edits))


def test_a_rescue_never_skips_a_checkpoint_that_rank_0_alone_has_asked_for(start, tmp_path):
    script = """
        import time, torch, ddpjob

        run = ddpjob.init(seed=0)
        model = torch.nn.Linear(16, 16)
        loader = torch.utils.data.DataLoader(torch.randn(64, 16), batch_size=2)
        model, optimizer, loader = run.prepare(model, torch.optim.SGD(model.parameters(), lr=0.01), loader)
        for x in run.steps(loader, 12):
            run.backward(model(x).square().mean())
            optimizer.step()
            optimizer.zero_grad()
            if run.is_main and run.step == 7:
                time.sleep(0.3)  # an evaluation, during which rank 1 goes on
                torch.save(run.unwrap(model).state_dict(), "expected.pt")
                run.save("best")
    """
    run = killed(start, [(1, 8)], write_script(tmp_path, script))
    assert_same_bits(ddpjob.load_weights(run.output / "checkpoints" / "best"), torch.load(tmp_path / "expected.pt"))


def test_a_script_whose_edits_a_sample_misses_gets_no_rescue(start, tmp_path):
    edits = "always:hidden", "often:shown"  # the second must not make the first pass for harmless
    run = killed(start, [(1, 7)], EDITS, *edits)
    assert steps_after("resuming at", run) == [1]
    assert "edits single values of a large tensor through .data" in run.printed
    assert_same_bits(results_in(run.output), plain(tmp_path, EDITS, *edits))


@pytest.mark.parametrize("beside", [False, True])
def test_the_ranks_of_a_node_each_copy_a_portion(start, tmp_path, beside):
    run = killed(start, [(0, 9), (1, 9)], "--snapshots", *["--beside"] * beside, EDITS)
    first, second = steps_after("resuming at", run)
    assert first >= 7
    assert second >= first + 7
    assert_same_bits(results_in(run.output), plain(tmp_path, EDITS))
    state_bytes = 3 * 4 * (2 * 16 * 48 + 3 * 48 + 16)
    portions = {size for size, thread in copies_of(run, 1) if (thread == "ddpjob-copy") == beside}
    assert portions
    assert all(0.45 < size / state_bytes < 0.55 for size in portions)


def test_a_copy_beside_the_step_is_dropped_if_the_script_has_changed_one_value_meanwhile(start, tmp_path):
    run = killed(start, [(1, 9)], "--snapshots", "--beside", EDITS, "always:hidden")
    assert "so steps now wait for snapshots" in run.printed
    assert steps_after("resuming at", run)[0] >= 7
    assert_same_bits(results_in(run.output), plain(tmp_path, EDITS, "always:hidden"))


@pytest.mark.parametrize("arguments", [[EDITS], [PROTECTED / "sharded.py", "fsdp"]], ids=["replicated", "sharded"])
def test_steps_go_on_while_large_slots_are_allocated(start, arguments):
    run = killed(start, [(1, 12)], "--snapshots", "--slow-slots=5", *arguments)
    assert steps_after("resuming at", run)[0] >= 6
