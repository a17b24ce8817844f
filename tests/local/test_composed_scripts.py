"""Scripts that combine habits at random get the right result, or are refused at their first start."""

import itertools
import random

import pytest
import torch

import ddpjob
from ddpjob.state.buckets import STATIC_GRAPH
from support.composed import KINDS, Kill, Recipe, in_one_process, under_ddpjob
from support.trainee import FULL_STORMS
from support.workers import Killed, on_workers

ROUNDING = 1e-9
ALL_SEEDS = range(200)
# Together these have every habit.
SEEDS = ALL_SEEDS if FULL_STORMS else (3, 4, 18, 26, 29, 57, 64, 69, 76, 77, 94, 98, 139)


def drawn_kills(chance, run, steps):
    """One, or now and then two, so that a resumed run is resumed too."""
    commits = sorted(chance.sample(range(1, steps), 2 if chance.random() < 0.25 else 1))
    spans = itertools.pairwise([*commits, steps])
    return [Kill(run, commit, chance.randrange(commit, min(2 * commit, end))) for commit, end in spans]


def assert_right_through_kills(recipe, folder, calm, kills):
    for number, weights in enumerate(calm[0]):
        torch.testing.assert_close(weights, in_one_process(recipe, number)[0], atol=ROUNDING, rtol=0)
    for kill in kills:
        with pytest.raises(Killed):
            on_workers(recipe.workers, lambda kill=kill: under_ddpjob(recipe, folder, kill))
    results = on_workers(recipe.workers, lambda: under_ddpjob(recipe, folder))
    log = "".join(file.read_text() for file in folder.rglob("train.log"))
    assert any(f"resuming at step {step} " in log for step in range(kills[-1].resumes_at, kills[-1].step + 1))
    warnings = {line.partition("undisturbed run's: ")[2] for line in log.splitlines() if "may differ" in line}
    is_exact = recipe.workers < 3 or not recipe.has("static graph")  # the promise's one exception
    assert warnings == (set() if is_exact else {STATIC_GRAPH})
    torch.testing.assert_close(results, [calm[0]] * recipe.workers, atol=0 if is_exact else ROUNDING, rtol=0)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.storm
def test_a_composed_script_is_right_or_refused_at_its_first_start(tmp_path, record_property, seed):
    chance = random.Random(seed)
    recipe = Recipe.drawn(chance)
    kills = drawn_kills(chance, chance.randrange(recipe.runs), in_one_process(recipe, 0)[1])
    print(recipe, kills)
    try:
        calm = on_workers(recipe.workers, lambda: under_ddpjob(recipe, tmp_path / "calm"))
    except ddpjob.Error as error:
        if not any(words in str(error) for words in recipe.refusals):
            raise
        record_property("outcome", "refused")
    else:
        assert_right_through_kills(recipe, tmp_path / "killed", calm, kills)
        record_property("outcome", "trained")


@pytest.mark.parametrize(
    ("recipe", "step"),
    [
        pytest.param(Recipe(("dataset with state",), 1, samples=6), 3, id="a counting dataset at an epoch's start"),
        pytest.param(Recipe(("stream", "order with state", "persistent processes"), 2), 7, id="a persistent stream"),
        pytest.param(Recipe(("thaws all", "static graph"), 3), 4, id="a static graph that begins frozen"),
        pytest.param(Recipe(("bucket views", "keeps zero gradients"), 3), 3, id="gradients that stay in their buckets"),
    ],
)
def test_habits_that_are_hard_to_resume_together(tmp_path, recipe, step):
    calm = on_workers(recipe.workers, lambda: under_ddpjob(recipe, tmp_path / "calm"))
    assert_right_through_kills(recipe, tmp_path / "killed", calm, [Kill(0, step, step)])


@pytest.mark.parametrize("seeds", [SEEDS, ALL_SEEDS], ids=["these", "all"])
def test_most_scripts_must_train_and_every_habit_is_tried(seeds):
    recipes = [Recipe.drawn(random.Random(seed)) for seed in seeds]
    assert sum(not recipe.refusals for recipe in recipes) >= 2 / 3 * len(recipes)
    assert {habit for recipe in recipes for habit in recipe.habits} == {habit for kind in KINDS for habit in kind}
