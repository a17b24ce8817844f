"""An exception that comes back at the same step with the same traceback."""

import pytest

from ddpjob_operator.spec import crd
from support.world import World


def traceback(line=7, exception="KeyError: 'age'"):
    return f'Traceback (most recent call last):\n  File "train.py", line {line}, in <module>\n    row[key]\n{exception}'


def fail(world, details, seconds=5):
    """Every attempt gets further than the last by rank 0's count, so that no other rule ends the job."""
    while not world.settle(seconds=seconds).is_final:
        world.train()
        world.crash(world.pod(world.status.attempt % 2), **details(world.status.attempt))
    return world.status.reason, world.status.attempt


def same(attempt):
    return {"message": traceback(exception=f"KeyError: 'age' at {attempt} o'clock"), "step": 40}


def as_stored(policy):
    """With the defaults that the API server fills in."""
    schema = crd.resource_schema()["properties"]["spec"]["properties"]["failurePolicy"]
    defaults = {name: field["default"] for name, field in schema["properties"].items() if "default" in field}
    return defaults | (schema["default"] if policy is None else policy)


@pytest.mark.parametrize("library", [True, False])
def test_the_third_time_fails_the_job_and_says_so(library):
    world = World(library=library)
    assert fail(world, same) == ("CrashLoop", 3)
    assert "the same exception came 3 times at step 40" in world.status.message
    assert world.status.last_failure.attempt == 3


@pytest.mark.parametrize(
    ("policy", "attempts"),
    [
        ({"hangTimeoutSeconds": 5}, 3),
        ({"maxRestarts": 5}, 6),
        ({"maxRestarts": 8}, 9),
        ({"maxRestarts": 8, "onRepeatedError": "fail"}, 3),
        ({"onRepeatedError": "restart"}, 6),
        (as_stored(None), 3),
        (as_stored(None) | {"maxRestarts": 8}, 9),  # patched later
        (as_stored({"maxRestarts": 5}), 6),
        (as_stored({}), 6),  # as the release has stored it
    ],
)
def test_a_given_max_restarts_keeps_its_count(policy, attempts):
    assert fail(World(failurePolicy=policy), same)[1] == attempts


@pytest.mark.parametrize(
    "details",
    [
        lambda attempt: {"message": traceback(), "step": attempt},
        lambda attempt: {"message": traceback(line=attempt), "step": 40},
        lambda attempt: {"message": traceback(exception=f"Error{attempt}"), "step": 40},
        lambda attempt: {"message": traceback(), "step": 40, "collateral": True},
        lambda attempt: {"message": traceback()},
    ],
    ids=["other steps", "other lines", "other classes", "a broken connection", "an agent that tells no step"],
)
def test_other_crashes_get_all_restarts(details):
    assert fail(World(), details) == ("RestartLimitExceeded", 6)


def test_a_kill_in_between_does_not_hide_it():
    assert fail(World(), lambda attempt: {"exit_code": 137} if attempt == 2 else same(attempt)) == ("CrashLoop", 4)


@pytest.mark.parametrize(("seconds", "attempts"), [(5, 3), (70, 6)])
def test_a_script_whose_steps_were_never_seen_may_have_made_some_if_it_ran_for_long(seconds, attempts):
    assert fail(World(library=False), lambda _: {"message": traceback(), "step": 0}, seconds)[1] == attempts
