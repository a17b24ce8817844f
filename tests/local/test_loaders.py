import itertools
import random

import numpy
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import data
from torch.utils.data import DataLoader

import ddpjob
from support.waiting import wait_for
from support.workers import Killed, die, on_one_worker, on_workers


class Augmented(data.Dataset):
    offset = 0

    def __len__(self):
        return 11

    def __getitem__(self, index):
        return {"index": index + self.offset, "noise": (torch.rand(()), random.random(), numpy.random.rand())}


def read(folder, make_loader, workers=1, epochs=1, **options):
    """The batches of all ranks, by step."""

    def train():
        run = ddpjob.init(output_dir=folder)
        loader = run.prepare(make_loader(), **options)
        return [(run.step, batch) for _ in run.epochs(epochs) for batch in loader]

    return sorted(itertools.chain(*on_workers(workers, train)), key=lambda each: each[0])


def test_a_samples_randomness_depends_on_neither_workers_nor_loader_processes(tmp_path):
    def noise(name, workers, **options):
        def make():
            return DataLoader(data.Subset(Augmented(), range(1, 11)), 2, shuffle=True, **options)

        batches = read(tmp_path / name, make, workers, epochs=2, global_batch_size=4)
        return {
            (step, *map(float, row))
            for step, batch in batches
            for row in zip(batch["index"], *batch["noise"], strict=True)
        }

    alone = noise("a", 1)
    assert all(len({row[column] for row in alone}) == 20 for column in (2, 3, 4))
    assert noise("b", 3, num_workers=1) == noise("c", 2, num_workers=2, persistent_workers=True) == alone


@settings(max_examples=12)
@given(st.integers(2, 40), st.integers(1, 5), st.integers(1, 3), st.integers(1, 3), st.integers(1, 6), st.booleans())
def test_real_workers_see_every_sample_once_per_epoch_across_a_resume(
    tmp_path_factory, length, batch_size, first_size, second_size, stop, shuffle
):
    folder = tmp_path_factory.mktemp("resume")
    steps_per_epoch = -(-length // (batch_size * first_size))

    def train(steps):
        run = ddpjob.init(output_dir=folder)
        loader = run.prepare(DataLoader(range(length), batch_size, shuffle))
        weight, counted = torch.zeros(length, requires_grad=True), []
        for indices in run.steps(loader, steps):
            weight.grad = None
            run.backward(weight[indices].mean())  # a stand-in has no gradient
            counted += [(run.step // steps_per_epoch, index) for index in weight.grad.nonzero().flatten().tolist()]
        return counted

    total = 2 * steps_per_epoch
    legs = on_workers(first_size, lambda: train(min(stop, total))) + on_workers(second_size, lambda: train(total))
    assert sorted(itertools.chain(*legs)) == list(itertools.product(range(2), range(length)))


def test_a_resume_at_sample_10_000_000_fetches_no_earlier_sample(tmp_path):
    class Huge(data.Dataset):
        lowest = 10**9

        def __len__(self):
            return 10_000_010

        def __getitems__(self, indices):
            Huge.lowest = min(Huge.lowest, indices[0])
            return [len(indices)]

    def train(steps):
        run = ddpjob.init(output_dir=tmp_path)
        loader = run.prepare(DataLoader(Huge(), 1_000_000))
        return [int(batch) for batch in run.steps(loader, steps)], Huge.lowest

    assert on_one_worker(lambda: train(10)) == ([1_000_000] * 10, 0)
    assert on_one_worker(lambda: train(11)) == ([10], 10_000_000)


def test_the_fast_path_gives_the_batches_that_pytorch_gives(tmp_path):
    rows = data.TensorDataset(torch.randn(20, 2), torch.arange(20))
    dataset = data.Subset(data.Subset(rows, list(range(19, 2, -1))), torch.arange(1, 15))
    ours = [batch for _, batch in read(tmp_path, lambda: DataLoader(dataset, 4, drop_last=True))]
    torch.testing.assert_close(ours, list(DataLoader(dataset, 4, drop_last=True)), atol=0, rtol=0)


def test_collate_fn_and_worker_init_fn_are_kept(tmp_path):
    def shift(_):
        data.get_worker_info().dataset.offset = 100

    def make():
        return DataLoader(
            Augmented(), 6, num_workers=1, worker_init_fn=shift, collate_fn=lambda rows: tuple(r["index"] for r in rows)
        )

    assert [batch for _, batch in read(tmp_path, make)] == [tuple(range(100, 106)), tuple(range(106, 111))]


def test_a_distributed_sampler_is_replaced_so_that_nothing_is_padded(tmp_path):
    batches = read(tmp_path, lambda: DataLoader(range(7), 2, sampler=data.DistributedSampler(range(7))), workers=2)
    assert sorted(torch.cat([batch for _, batch in batches]).tolist()) == list(range(7))


def test_another_sampler_is_honoured_and_is_the_same_at_every_size(tmp_path):
    def make():
        return DataLoader(range(9), 2, sampler=data.WeightedRandomSampler([0, 1, 0, 1, 1, 0, 0, 0, 0], 24))

    def drawn(name, workers):
        batches = read(tmp_path / name, make, workers, epochs=2, global_batch_size=4)
        return sorted((step, index) for step, batch in batches for index in batch.tolist())

    alone = drawn("a", 1)
    assert (len(alone), {index for _, index in alone}) == (48, {1, 3, 4})
    assert drawn("b", 2) == alone


class OwnShards(data.Sampler):
    def __len__(self):
        return 4

    def __iter__(self):
        return iter(range(torch.distributed.get_rank(), 8, 2))


class ShardedStream(data.IterableDataset):
    __iter__ = OwnShards.__iter__


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: DataLoader(range(8), 2, sampler=OwnShards()), "the sampler OwnShards gives each rank another order"),
        (lambda: DataLoader(ShardedStream(), 2), "the dataset ShardedStream yields other samples on each rank"),
        (lambda: DataLoader(range(3), 2, drop_last=True), "3 samples, which make no step with a global batch of 4"),
        (lambda: [1, 2], "got a list"),
    ],
)
def test_what_cannot_be_split_is_refused_by_name(tmp_path, make, message):
    with pytest.raises(ddpjob.Error, match=message):
        read(tmp_path, make, workers=2)


def test_a_changed_dataset_length_is_named(tmp_path):
    read(tmp_path, lambda: DataLoader(range(8), 2))
    with pytest.raises(ddpjob.Error, match="the dataset's length was 8 and is now 9"):
        read(tmp_path, lambda: DataLoader(range(9), 2), epochs=2)


def test_a_stream_in_a_loader_process_resumes_by_replay(tmp_path):
    class Numbers(data.IterableDataset):
        def __init__(self, length):
            self.length = length

        def __iter__(self):
            return iter(range(self.length))

    def train(steps, length=20):
        run = ddpjob.init(output_dir=tmp_path)
        loader = run.prepare(DataLoader(Numbers(length), 3, num_workers=2))
        return [batch.tolist() for batch in run.steps(loader, steps)]

    assert on_one_worker(lambda: train(2)) == [[0, 1, 2], [3, 4, 5]]
    with pytest.raises(ddpjob.Error, match="ends after 4 samples, but the run had got to sample 6"):
        on_one_worker(lambda: train(3, length=4))
    assert on_one_worker(lambda: train(3)) == [[6, 7, 8]]


def test_a_look_at_a_batch_and_a_second_pass_are_no_steps(tmp_path):
    def train():
        run = ddpjob.init(output_dir=tmp_path)
        loader = run.prepare(DataLoader(range(6), 2))
        seen = [next(iter(loader)).tolist()]
        for _ in run.epochs(1):
            seen += [next(iter(loader)).tolist(), *(batch.tolist() for batch in loader), len(list(loader))]
        return seen, run.step

    assert on_one_worker(train) == ([[0, 1], [0, 1], [0, 1], [2, 3], [4, 5], 3], 3)


def test_two_training_loaders_in_one_epoch_are_refused(tmp_path):
    def train():
        run = ddpjob.init(output_dir=tmp_path)
        first, second = run.prepare(DataLoader(range(6), 2), DataLoader(range(6), 2))
        return [(list(first), list(second)) for _ in run.epochs(1)]

    with pytest.raises(ddpjob.Error, match="train=False"):
        on_one_worker(train)


def test_a_second_loop_resumes_without_the_first(tmp_path):
    def train(folder, die_at=None):
        run = ddpjob.init(output_dir=tmp_path / folder, checkpoint_every_steps=1)
        model = run.prepare(torch.nn.Linear(1, 1))
        optimizer = run.prepare(torch.optim.SGD([model.weight], lr=0.1, momentum=0.5))
        loader = run.prepare(DataLoader(torch.randn(6, 1), 2, shuffle=True))

        def step(x):
            if run.step == die_at:
                wait_for(lambda: list(run.output_dir.glob(f"checkpoints/step-{die_at}-*")), "the checkpoint")
                die()
            run.backward(model(x).square().mean())
            optimizer.step()
            model.zero_grad()

        for _ in run.epochs(2):
            for x in loader:
                step(x)
        # None of this may happen twice.
        optimizer.param_groups[0]["lr"] *= 0.5
        optimizer.add_param_group({"params": [model.bias]})
        torch.nn.init.normal_(model.bias)
        drawn_between = torch.randn(())
        for x in run.steps(loader, 4):
            step(x + drawn_between)
        return run.step, model.weight.item(), model.bias.item()

    for die_at in (3, 8):
        with pytest.raises(Killed):
            on_one_worker(lambda die_at=die_at: train("killed", die_at))
    assert on_one_worker(lambda: train("killed")) == on_one_worker(lambda: train("undisturbed"))
