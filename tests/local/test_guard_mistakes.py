"""A script that `ddpjob.protect` cannot keep exact is told so at its first start, with the fix."""

import copy
import itertools
import threading

import numpy
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader
from tqdm import tqdm

import ddpjob
from support.guarded import Noisy, interrupt, run, stored_files
from support.local import write_script
from support.workers import on_workers


def train(training, guard, each_step=lambda: None):
    for _ in guard(range(5)):
        training.step()
        each_step()


def without_the_optimizer(training):
    ddpjob.protect(training.model, output_dir=training.folder)


def without_the_model(training):
    ddpjob.protect(training.optimizer, output_dir=training.folder)


def a_second_optimizer(training):
    train(training, training.protect(), torch.optim.SGD(nn.Linear(1, 1).parameters()).step)


def a_new_optimizer_for_the_model(training):
    guard = training.protect()
    training.optimizer = torch.optim.SGD(training.model.parameters())
    train(training, guard)


def a_scheduler(training):
    scheduler = torch.optim.lr_scheduler.StepLR(training.optimizer, 1)
    train(training, training.protect(), scheduler.step)


def a_scaler(training):
    scaler = torch.amp.GradScaler("cpu")
    train(training, training.protect(), scaler.get_scale)


def a_moving_average(training):
    average = copy.deepcopy(training.model)
    train(training, training.protect(), lambda: average[0].weight.data.lerp_(training.model[0].weight.data, 0.1))


def a_generator(training):
    chance = numpy.random.default_rng(0)
    train(training, training.protect(), chance.random)


def no_guarded_loop(training):
    training.protect()
    training.step()


def only_a_guarded_evaluation(training):
    list(training.protect()(range(3)))
    training.step()


def an_iterator_beside_the_loop(training):
    guard = training.protect()
    batches = iter(DataLoader(Noisy(), 2))
    for _ in guard(range(5)):
        training.step(next(batches))


def an_iterator_from_before_protect(training):
    batches = iter(DataLoader(Noisy(), 2))
    for _ in training.protect()(range(5)):
        training.step(next(batches))


def an_iterator_for_several_loops(training):
    guard, stream = training.protect(), (torch.randn(2, 3) for _ in itertools.count())
    for _ in guard(range(3)):
        for x in guard(itertools.islice(stream, 3)):
            training.step(x)


def a_guarded_iterator_in_another_loop(training):
    guard, batches = training.protect(), None
    for _ in guard(range(5)):
        batches = batches or iter(guard(DataLoader(Noisy(), 2)))
        training.step(next(batches))


def reading_ahead(items):
    for earlier, _ in itertools.pairwise(items):
        yield earlier


def a_zip_around_the_outer_loop(training):
    guard = training.protect()
    for _ in zip(guard(range(3)), "abc", strict=True):
        for index in guard(range(4)):
            if index == 3:
                break
            training.step()


def two_guarded_loops_side_by_side(training):
    guard = training.protect()
    for _ in zip(guard(range(3)), guard(range(3)), strict=True):
        training.step()


def a_guarded_loop_that_is_never_read(training):
    unread = iter(training.protect()(range(3)))
    training.step()
    return unread


def around(wrap):
    def script(training):
        for _ in wrap(training.protect()(range(9))):
            training.step()

    return script


MISTAKES = [
    (lambda training: training.protect(lock=threading.Lock()), r"lock is a lock, which .* cannot save. .*vars\(it\)"),
    (lambda training: training.protect(state={"a": [object()]}), r"state\['a'\]\[0\] is a object, which"),
    (lambda training: training.protect(0.5), "argument 3 is a float, .* Keep it in a dict"),
    (lambda training: training.protect(nn.LazyLinear(1)), "lazy parameters"),
    (lambda training: [training.protect(), training.protect()], "ddpjob.protect was called before"),
    (lambda training: training.protect()(10), r"guard\(...\) got a int"),
    (lambda training: training.protect().save("../best"), "cannot name a checkpoint"),
    (without_the_optimizer, r"got no optimizer.*ddpjob.protect\(model, optimizer\)"),
    (without_the_model, r"Adam trains 4 parameter\(s\) that ddpjob.protect did not get"),
    (a_second_optimizer, "the optimizer SGD steps, and ddpjob.protect did not get it"),
    (a_new_optimizer_for_the_model, "the optimizer SGD steps"),
    (a_scheduler, "has a StepLR that ddpjob.protect did not get"),
    (a_scaler, "has a GradScaler that"),
    (a_moving_average, r"average \(a Sequential\) changes .* ddpjob.protect\(..., average\)"),
    (a_generator, r"chance \(a Generator\) changes"),
    (no_guarded_loop, "stepped outside every guarded loop"),
    (only_a_guarded_evaluation, "stepped outside every guarded loop"),
    (an_iterator_beside_the_loop, "is read across the items of a guarded loop"),
    (an_iterator_from_before_protect, "is read across the items of a guarded loop"),
    (an_iterator_for_several_loops, "reads on in an iterator that an earlier loop has begun"),
    (a_guarded_iterator_in_another_loop, "is read on after the loop around it has moved on"),
    (two_guarded_loops_side_by_side, "has begun before the one in .* has given an item"),
    (a_guarded_loop_that_is_never_read, "has stepped outside every guarded loop"),
    (around(lambda items: enumerate(tqdm(items))), r"enumerate\(...\) around .* Put guard outermost"),
    (around(lambda items: zip(range(9), items, strict=True)), r"zip\(...\) around"),
    (a_zip_around_the_outer_loop, r"zip\(...\) around"),
    (around(reading_ahead), r"reading_ahead\(...\) around"),
    (around(itertools.cycle), r"cycle\(...\) around"),
    (around(lambda items: itertools.islice(items, 5)), r"islice\(...\) around"),
]


@pytest.mark.parametrize(("script", "message"), MISTAKES, ids=[message[:30] for _, message in MISTAKES])
def test_a_mistake_is_refused_at_the_first_start(tmp_path, script, message):
    with pytest.raises(ddpjob.Error, match=message):
        run(script, tmp_path)
    assert stored_files(tmp_path) == {}


def test_protect_before_the_process_group_is_refused(tmp_path):
    def script():
        model = nn.Linear(1, 1)
        ddpjob.protect(model, torch.optim.SGD(model.parameters()), output_dir=tmp_path)

    with pytest.raises(ddpjob.Error, match=r"Call ddpjob\.protect after torch\.distributed\.init_process_group"):
        on_workers(2, script)


def test_uneven_inputs_under_join_are_refused(tmp_path):
    def script(training):
        guard = training.protect()
        with training.model.join():
            train(training, guard)

    with pytest.raises(ddpjob.Error, match="leave Join out"):
        run(script, tmp_path, workers=2)


def test_a_probe_with_an_optimizer_of_its_own_is_no_mistake(tmp_path):
    def script(training):
        train(training, training.protect(), lambda: torch.optim.SGD(nn.Linear(1, 1).parameters()).step())

    assert run(script, tmp_path)[0][2] == 5


def with_state(training):
    train(training, training.protect(state={"a": 1}))


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (lambda training: train(training, training.protect()), "holds object state, which the script has not"),
        (lambda training: ddpjob.init(output_dir=training.folder), "was written under ddpjob.protect"),
    ],
)
def test_the_state_of_another_script_is_refused_and_not_touched(tmp_path, script, message):
    interrupt(with_state, tmp_path, 3)
    before = stored_files(tmp_path)
    with pytest.raises(ddpjob.Error, match=message):
        run(script, tmp_path)
    assert stored_files(tmp_path) == before


def test_a_script_that_never_gets_back_to_its_loop_fails_with_the_fix_and_no_traceback_of_ours(start, tmp_path):
    script = """
        import os, torch, ddpjob
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters())
        guard = ddpjob.protect(model, optimizer)
        if os.environ["DDPJOB_ATTEMPT"] == "1":
            for step in guard(range(9)):
                if step == 5:
                    os._exit(1)
                optimizer.step()
    """
    run = start(write_script(tmp_path, script))
    status = run.fails()
    assert (status["reason"], status["attempt"]) == ("FatalError", 2)
    assert "the script has not come back to that loop" in status["message"]
    assert "ddpjob/" not in run.printed.partition("attempt 2")[2]
