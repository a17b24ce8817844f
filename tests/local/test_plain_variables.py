"""A run names a plain variable that steers training, since a resume loses it. One that is only shown is fine."""

import pytest
from torch.utils.data import DataLoader

from support.reading import X, assert_right, kill, train


def warms_up_by_a_counter(training):
    count = 0
    for x in training.run.steps(training.run.prepare(DataLoader(X, 6)), 8):
        count += len(x) // 6
        rate = 0.01 * count
        for group in training.optimizer.param_groups:
            group["lr"] = rate
        training.step(x)


def stops_by_a_sum_over_the_epoch(training):
    loader = training.run.prepare(DataLoader(X, 6))
    for _ in training.run.epochs(2):
        sizes = []
        for x in loader:
            training.step(x)
            sizes.append(len(x))
        if sum(sizes) > 99:
            break


def goes_back_to_the_best(training):
    loader, best, weights = training.run.prepare(DataLoader(X, 6)), 0, None
    for epoch in training.run.epochs(2):
        for x in loader:
            training.step(x)
        if (score := 2 - epoch) > best:
            best, weights = score, {name: each.clone() for name, each in training.bare.state_dict().items()}
    training.bare.load_state_dict(weights)


@pytest.mark.parametrize(
    ("script", "names"),
    [
        (warms_up_by_a_counter, "count"),
        (stops_by_a_sum_over_the_epoch, "sizes"),
        (goes_back_to_the_best, "best, weights"),
    ],
)
def test_a_variable_that_steers_training_is_named_before_any_fault_and_on_a_resume(tmp_path, script, names):
    log, warning = tmp_path / "train.log", f"the loop changes {names} and goes by that"
    kill(script, tmp_path, 2, workers=1)
    assert log.read_text().count(warning) == 1
    train(script, tmp_path, workers=1)
    assert log.read_text().count(warning) == 2


def test_values_that_are_only_shown_or_are_made_anew_raise_no_alarm(tmp_path):
    def script(training):
        run, group = training.run, training.optimizer.param_groups[0]
        loader, smooth, count, history = run.prepare(DataLoader(X, 6)), 0.0, 0, {"sums": []}
        for epoch in run.epochs(2):
            total, scale = 0.0, 1 + epoch
            for x in loader:
                last = x * scale
                training.step(last)
                total, count = total + x.sum(), count + 1
                smooth = 0.9 * smooth + 0.1 * x.sum()
                if count % 2:
                    run.report(smooth=smooth)
            mean = run.gather(total).sum() / count
            history["sums"].append(mean)
            group["lr"] *= float(last.sigmoid().mean())
            print(f"{mean:.3f}", history)

    assert_right(script, tmp_path, None, 6, workers=1)


class Patience:
    def __init__(self):
        self.best, self.waited = -1, 0

    def __call__(self, score):
        if score > self.best:
            self.best, self.waited = score, 0
            return False
        self.waited += 1
        return self.waited > 3

    @property
    def is_over(self):
        return self.waited > 3


class KeptPatience(Patience):
    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


class Meter:
    def __init__(self):
        self.reset()

    def reset(self):
        self.values, self.count = [], 0

    def update(self, value):
        self.values.append(float(value))
        self._count()

    def _count(self):
        self.count += 1

    def mean(self):
        return sum(self.values) / self.count


def stops_by_a_call(training):
    loader, patience = training.run.prepare(DataLoader(X, 6)), Patience()
    for epoch in training.run.epochs(2):
        for x in loader:
            training.step(x)
        if patience(-epoch):
            break


def stops_by_a_property_of_a_part(training):
    loader, training.patience = training.run.prepare(DataLoader(X, 6)), Patience()
    for epoch in training.run.epochs(2):
        for x in loader:
            training.step(x)
        training.patience(-epoch)
        if training.patience.is_over:
            break


def returns_by_a_subclass(training):
    class Impatience(Patience):
        def __call__(self, score):
            return super().__call__(2 * score)

    loader, patience = training.run.prepare(DataLoader(X, 6)), Impatience()
    for epoch in training.run.epochs(2):
        for x in loader:
            training.step(x)
        if patience(-epoch):
            return


def sets_the_rate_by_a_meter(training):
    loader = training.run.prepare(DataLoader(X, 6))
    for _ in training.run.epochs(2):
        meter = Meter()
        for x in loader:
            training.step(x)
            meter.update(x.abs().mean())
        training.optimizer.param_groups[0]["lr"] = 0.1 * meter.mean()


@pytest.mark.parametrize(
    ("script", "names"),
    [
        (stops_by_a_call, "patience.best, patience.waited"),
        (stops_by_a_property_of_a_part, "training.patience.best, training.patience.waited"),
        (returns_by_a_subclass, "patience.best, patience.waited"),
        (sets_the_rate_by_a_meter, "meter.count, meter.values"),
    ],
)
def test_what_a_method_changes_is_named_too(tmp_path, script, names):
    train(script, tmp_path, workers=1)
    assert f"the loop changes {names} and goes by that" in (tmp_path / "train.log").read_text()


def test_objects_that_are_registered_only_shown_or_reset_raise_no_alarm(tmp_path):
    def script(training):
        run, patience, shown, score, fresh = training.run, KeptPatience(), Meter(), Meter(), Meter()
        run.register("patience", patience)
        loader, optimizer = run.prepare(DataLoader(X, 6)), training.optimizer
        for _ in run.epochs(2):
            for x in loader:
                training.step(x)
                shown.update(x.sum())
            row = {}
            row["mean"], row["rate"] = shown.mean(), optimizer.param_groups[0]["lr"]
            print(row)
            score.reset()
            fresh = Meter()
            for x in X:
                score.update(training.bare(x).detach())
                fresh.update(x.sum())
            if patience(score.mean() + fresh.mean()):
                break

    assert_right(script, tmp_path, None, 6, workers=1)


def test_an_object_that_a_registered_one_holds_raises_no_alarm_whatever_that_answers_to_getattr(tmp_path):
    class Holder:
        def __init__(self, **parts):
            self.parts = parts

        def __getattr__(self, name):
            return self.parts[name]

        def state_dict(self):
            return {name: each.state_dict() for name, each in self.parts.items()}

        def load_state_dict(self, state):
            for name, each in self.parts.items():
                each.load_state_dict(state[name])

    def script(training):
        loader, patience = training.run.prepare(DataLoader(X, 6)), KeptPatience()
        training.run.register("holder", Holder(patience=patience))
        for epoch in training.run.epochs(7):
            for x in loader:
                training.step(x)
            if patience(-epoch):
                break

    assert_right(script, tmp_path, None, 10, workers=1)
