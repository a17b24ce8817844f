"""`guard(...)` finds its place in whatever a loop reads. The reference is the same function without `protect`."""

import itertools
import random

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, TensorDataset, WeightedRandomSampler
from tqdm import tqdm
from tqdm.auto import tqdm as auto_tqdm

import ddpjob
from support.guarded import Noisy, assert_resumes_exactly, interrupt, log_of, run, stored_files

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


class Stream(IterableDataset):
    def __iter__(self):
        data, process = Noisy(), torch.utils.data.get_worker_info()
        return (data[index] for index in torch.randperm(80 // (process.num_workers if process else 1)).tolist())


class OwnGenerator(Noisy):
    def __init__(self):
        super().__init__()
        self.chance = random.Random(3)

    def __getitem__(self, index):
        return self.x[index] * self.chance.random()


def seeded():
    return torch.Generator().manual_seed(5)


LOADERS = {
    "shuffled": lambda: DataLoader(Noisy(), 2, shuffle=True),
    "with a generator": lambda: DataLoader(Noisy(), 2, shuffle=True, generator=seeded()),
    "weighted": lambda: DataLoader(Noisy(), 2, sampler=WeightedRandomSampler(torch.arange(80) + 1, 80)),
    "processes": lambda: DataLoader(Noisy(), 2, shuffle=True, num_workers=2),
    "persistent": lambda: DataLoader(Noisy(), 2, True, num_workers=3, persistent_workers=True, generator=seeded()),
    "dataset's generator": lambda: DataLoader(OwnGenerator(), 2, shuffle=True),
    "dataset's generator, persistent": lambda: DataLoader(OwnGenerator(), 2, num_workers=2, persistent_workers=True),
    "stream": lambda: DataLoader(Stream(), 2),
    "stream in processes": lambda: DataLoader(Stream(), 2, num_workers=2),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_a_loader_gives_the_same_batches_after_a_resume(tmp_path, kind):
    def script(training):
        loader, guard = LOADERS[kind](), training.protect()
        for _ in guard(range(3)):
            for x in guard(loader):
                training.step(x)

    # In the first batches, at the end of an epoch, far into one, and before its last batch.
    assert assert_resumes_exactly(script, tmp_path, 2, 40, 71, 79) == 41


def looked_at(items):
    items.unread = iter(items)
    return items


WRAPPERS = {
    "enumerate(guard)": lambda guard, loader: enumerate(guard(loader), 1),
    "guard(enumerate)": lambda guard, loader: guard(enumerate(loader, 1)),
    "tqdm(enumerate(guard))": lambda guard, loader: tqdm(enumerate(guard(loader)), total=len(loader)),
    "guard(enumerate(tqdm))": lambda guard, loader: guard(enumerate(tqdm(loader))),
    "guard(enumerate(tqdm.auto))": lambda guard, loader: guard(enumerate(auto_tqdm(loader))),
    "another eager wrapper": lambda guard, loader: enumerate(looked_at(guard(loader))),
    "guard(zip)": lambda guard, loader: guard(zip(range(35), loader, strict=False)),
    "guard(islice)": lambda guard, loader: guard(itertools.islice(enumerate(loader), 35)),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_wrapped_loader_counts_on(tmp_path, wrapper):
    def script(training):
        loader = DataLoader(Noisy(), 2, shuffle=True, num_workers=2, persistent_workers=True)
        guard = training.protect()
        for _ in guard(range(3)):
            for index, x in WRAPPERS[wrapper](guard, loader):
                training.step(x * (1 + index / 40))

    assert (
        assert_resumes_exactly(script, tmp_path, 66) == (105 if "zip" in wrapper or "islice" in wrapper else 120) - 66
    )


@pytest.mark.parametrize("kind", ["shuffled", "with a generator", "persistent", "stream"])
def test_an_iterator_that_is_never_read_costs_no_safe_point(tmp_path, kind):
    """The bar of tqdm.auto makes one, and then another for the loop."""

    def script(training):
        loader, validation, guard = LOADERS[kind](), DataLoader(Noisy(6), 2, shuffle=True), training.protect()
        for _ in auto_tqdm(guard(range(3))):
            batches, held_out = auto_tqdm(guard(loader)), auto_tqdm(guard(validation))
            for x in batches:
                training.step(x)
            score = sum(training.bare(x).sum().item() for x in held_out)
        return score

    assert assert_resumes_exactly(script, tmp_path, 2, 40, 71) == 49
    assert "WARNING" not in log_of(tmp_path)


def test_a_bar_on_rank_0_alone_resumes_with_more_workers(tmp_path):
    def script(training):
        guard = training.protect()
        for _ in guard(range(3)):
            for _ in (auto_tqdm if training.rank == 0 else iter)(guard(range(4))):
                training.step()

    interrupt(script, tmp_path, 6)
    assert [done for _, _, done in run(script, tmp_path, workers=2)] == [6, 6]


@pytest.mark.parametrize("place", ["above", "below"])
def test_persistent_processes_keep_their_state_through_a_pass_that_is_never_read(tmp_path, place):
    def script(training):
        validation, sums = DataLoader(Noisy(8), 2, num_workers=2, persistent_workers=True), []
        guard = training.protect(sums)
        for epoch in guard(range(4)):
            bar = auto_tqdm(guard(validation)) if place == "above" else None
            for _ in guard(range(4)):
                training.step()
            bar = bar or auto_tqdm(validation)
            if epoch % 2:
                sums.append(sum(x.sum().item() for x in bar))
        return sums

    assert assert_resumes_exactly(script, tmp_path, 6, 13) == 3


def test_a_persistent_pass_from_before_the_first_loop_leads_on_to_the_next(tmp_path):
    def script(training):
        loader, guard = LOADERS["persistent"](), training.protect()
        for _, x in guard(enumerate(loader)):
            training.step(x)
        for _, x in guard(enumerate(loader)):
            training.step(x)

    assert assert_resumes_exactly(script, tmp_path, 20, 60) == 20


@pytest.mark.parametrize("wrap", [auto_tqdm, enumerate])
def test_a_model_that_runs_between_a_wrapper_and_its_loop_is_noticed(tmp_path, wrap):
    def script(training):
        guard = training.protect()
        for _ in guard(range(3)):
            items = wrap(guard(range(4)))
            scale = training.bare(torch.ones(3)).item()
            for _ in items:
                training.step(scale * torch.randn(4, 3))

    assert assert_resumes_exactly(script, tmp_path, 6) == 8
    assert "the model runs above the loop" in log_of(tmp_path)


def test_a_loader_skips_in_its_sampler(tmp_path):
    class Counted(Noisy):
        loads = 0

        def __getitem__(self, index):
            self.loads += 1
            return super().__getitem__(index)

    def script(training):
        data = Counted(200)
        for x in training.protect()(DataLoader(data, 1, shuffle=True)):
            training.step(x)
        return data.loads

    interrupt(script, tmp_path, 150)
    assert 50 <= run(script, tmp_path)[0][0] <= 60


def test_an_unguarded_persistent_loader_and_a_break_keep_their_random_state(tmp_path):
    def script(training):
        options = {"shuffle": True, "num_workers": 2, "persistent_workers": True}
        loader, validation = DataLoader(Noisy(), 2, **options), DataLoader(Noisy(6), 2, **options)
        next(iter(loader))  # a look at a batch, before there is a guard
        sums = []
        guard = training.protect(sums)
        for _ in guard(range(4)):
            for index, x in enumerate(guard(loader)):
                if index == 10:
                    break
                training.step(x)
            sums.append(sum(x.sum().item() for x in validation))
        return sums

    assert_resumes_exactly(script, tmp_path, 15, 30)


def test_a_loader_that_is_made_in_each_epoch_resumes(tmp_path):
    def script(training):
        guard = training.protect()
        for epoch in guard(range(3)):
            loader = DataLoader(Noisy(40 + 2 * epoch), 2, shuffle=True, num_workers=1, persistent_workers=True)
            for x in guard(loader):
                training.step(x)

    assert_resumes_exactly(script, tmp_path, 20, 35)


def forever(loader):
    while True:
        yield from loader


def shuffled_by_hand():
    x = Noisy().x
    while True:
        yield from x[torch.randperm(80)].split(8)


class Seeker:
    def __init__(self):
        self.position = 0

    def __iter__(self):
        while True:
            self.position += 1
            yield torch.full((2, 3), self.position / 50) + torch.rand(2, 3)

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


SOURCES = {
    "a cycled loader": lambda: forever(DataLoader(Noisy(), 4, shuffle=True)),
    "a generator that shuffles": shuffled_by_hand,
    "an object that seeks": Seeker,
    "a list": lambda: list(Noisy().x.split(1)),
}


@pytest.mark.parametrize("kind", SOURCES)
def test_a_stream_resumes(tmp_path, kind):
    def script(training):
        guard = training.protect()
        for x in guard(SOURCES[kind]()):
            training.step(x)
            if guard.step == 60:
                break

    assert assert_resumes_exactly(script, tmp_path, 7, 55) == 5


@pytest.mark.parametrize("steps", [lambda _: itertools.count(), lambda guard: range(guard.step, 99)])
def test_a_count_resumes(tmp_path, steps):
    def script(training):
        guard = training.protect()
        for step in guard(steps(guard)):
            training.step(torch.randn(4, 3) * step)
            if step == 19:
                break

    assert assert_resumes_exactly(script, tmp_path, 5, 12) == 8


def sharded(length, seen):
    def script(training):
        data = TensorDataset(torch.arange(length), Noisy(length).x)
        sampler = DistributedSampler(data, training.size, training.rank)
        loader, guard = DataLoader(data, 2, sampler=sampler), training.protect()
        for epoch in guard(range(2)):
            sampler.set_epoch(epoch)
            for indices, x in guard(loader):
                seen.setdefault(epoch, []).extend(indices.tolist())
                training.step(x)
        return seen, torch.rand(()).item()

    return script


@pytest.mark.parametrize("workers", [1, 4])
def test_another_number_of_workers_carries_on_at_the_same_share_of_the_epoch(tmp_path, workers):
    interrupt(sharded(160, {}), tmp_path, 30, workers=2)
    results = [result for result, _, _ in run(sharded(160, {}), tmp_path, workers=workers)]
    order = torch.randperm(160, generator=torch.Generator().manual_seed(0)).tolist()
    assert sorted(index for seen, _ in results for index in seen[0]) == sorted(order[120:])
    assert len({drawn for _, drawn in results}) == workers
    assert f"2 worker(s), and {workers} carry on at the same share of the epoch. The batches now differ" in log_of(
        tmp_path
    )


@pytest.mark.parametrize("step", [7, 20], ids=["in an epoch", "between two"])
def test_a_loader_whose_length_has_changed_is_refused_and_nothing_is_touched(tmp_path, step):
    interrupt(sharded(40, {}), tmp_path, step)
    before = stored_files(tmp_path)
    with pytest.raises(ddpjob.Error, match=f"had 20 items when step {step} was saved, and now has 25. Resume with the"):
        run(sharded(50, {}), tmp_path)
    assert stored_files(tmp_path) == before


def test_another_item_after_a_resume_is_admitted(tmp_path):
    def script(training):
        def shuffled(batches=list(Noisy().x.split(8))):  # noqa: B006, B008
            random.shuffle(batches)  # each order builds on the last, and the guard cannot see the list
            return batches

        guard = training.protect()
        for _ in guard(range(3)):
            for x in guard(shuffled()):
                training.step(x)

    interrupt(script, tmp_path, 15)
    run(script, tmp_path)
    assert "has got another item than before" in log_of(tmp_path)


def test_a_loader_that_cannot_be_exact_is_admitted_at_the_first_start(tmp_path):
    def script(training):
        for x in training.protect()(DataLoader(Stream(), 8, num_workers=1, persistent_workers=True)):
            training.step(x)

    run(script, tmp_path)
    assert "a stream in persistent loader processes" in log_of(tmp_path)
