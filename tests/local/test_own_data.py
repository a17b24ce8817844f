"""Shards that each rank brings, loaders that make their own batches, and scores from ranks with no batch."""

import itertools
import os

import numpy
import pytest
import torch
from torch.utils import data
from torch.utils.data import DataLoader

import ddpjob
from support.reading import X, assert_close, assert_right, kill, plain, train
from support.workers import on_workers

SHARDS = [X[:17], X[17:]]


class Rows(data.Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]


class Stream(data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


class EveryOther(data.Dataset):
    """It has all the data, and picks by rank."""

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return X[2 * index + int(os.environ["RANK"])]


def joined(*batches_of_ranks):
    return [torch.cat([x for x in step if x is not None]) for step in itertools.zip_longest(*batches_of_ranks)]


@pytest.mark.parametrize(
    ("make", "options", "per_step"),
    [
        (lambda rows: DataLoader(Rows(rows), 3), {}, 3),
        (lambda rows: DataLoader(Stream(rows), 2), {"global_batch_size": 8}, 4),
        (lambda rows: DataLoader(rows, batch_sampler=torch.arange(len(rows)).split(3)), {}, 3),
    ],
    ids=["indexed", "accumulated stream", "batch sampler"],
)
def test_uneven_shards_are_trained_on_whole(tmp_path, make, options, per_step):
    def script(training):
        training.epochs(make(SHARDS[training.run.rank]), 2, sharded=True, **options)

    assert_right(script, tmp_path, plain(joined(*(rows.split(per_step) for rows in SHARDS)) * 2), kill_at=8)


def test_a_stream_that_shuffles_and_then_shards_gives_every_sample_once(tmp_path):
    class Shuffled(data.IterableDataset):
        def __iter__(self):
            left = list(range(11))
            drawn = (left.pop(int(torch.randint(len(left), ()))) for _ in range(11))
            return itertools.islice(drawn, int(os.environ["RANK"]), None, 2)

    def read():
        run = ddpjob.init(output_dir=tmp_path)
        loader = run.prepare(DataLoader(Shuffled(), 2), sharded=True)
        own = run.prepare(DataLoader(range(3 * run.rank, 3 + 4 * run.rank), 2), sharded=True, train=False)
        return run.gather(*(x for _ in run.epochs(1) for x in loader)).sort()[0].tolist(), run.gather(*own).tolist()

    assert on_workers(2, read) == [(list(range(11)), list(range(7)))] * 2


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda rank: Rows(SHARDS[rank]), "17 samples on rank 0 and 7 on rank 1"),
        (lambda rank: X[rank::2], "sample 0 of the dataset Tensor is another one on rank 1"),
        (lambda rank: EveryOther(), "sample 0 of the dataset EveryOther is another one on rank 1"),
        (lambda rank: data.Subset(Rows(X), range(rank, 24, 2)), "sample 0 of the dataset Subset is another one"),
    ],
)
def test_loaders_that_differ_are_refused(tmp_path, make, message):
    with pytest.raises(ddpjob.Error, match=f"{message}.*sharded=True"):
        train(lambda training: training.epochs(DataLoader(make(training.run.rank), 3)), tmp_path)


def test_augmentation_is_no_difference_and_the_comparison_leaves_no_trace(tmp_path):
    class Augmented(data.Dataset):
        def __init__(self):
            self.generator, self.fetched = numpy.random.default_rng(), 0

        def __len__(self):
            return 4

        def __getitem__(self, index):
            self.fetched += 1
            return index, torch.rand(()), self.generator.random(), os.urandom(4), f"/node-{os.getpid()}/{index}"

    class SeededByRank(Rows):
        def __getitem__(self, index):
            return self.rows[index] + numpy.random.default_rng([int(os.environ["RANK"]), index]).random()

    def prepare():
        run, dataset = ddpjob.init(output_dir=tmp_path), Augmented()
        run.prepare(DataLoader(dataset), DataLoader(SeededByRank(X)))
        return dataset.fetched

    assert on_workers(2, prepare) == [0, 0]


def test_shards_that_cannot_be_exact_are_refused(tmp_path):
    def script(shards=SHARDS, **options):
        return lambda training: training.epochs(DataLoader(shards[training.run.rank], 3), sharded=True, **options)

    with pytest.raises(ddpjob.Error, match="the shard of rank 1 gives no batch"):
        train(script([X, X[:0]]), tmp_path)
    with pytest.raises(ddpjob.Error, match="must be a multiple of 6"):
        train(script(global_batch_size=8), tmp_path)
    with pytest.raises(ddpjob.Error, match="may shrink to 1"):
        train(script(), tmp_path, LOCAL_WORLD_SIZE=1, DDPJOB_FULL_NODES=2, DDPJOB_MIN_NODES=1)
    kill(script(), tmp_path, 2)
    with pytest.raises(ddpjob.Error, match="in the middle of 2 workers' shards"):
        train(script(), tmp_path, workers=1)


UNEVEN = [part.tolist() for part in torch.arange(24).split([2, 6, 1, 4, 3, 5, 3])]
EVEN = [part.tolist() for part in torch.arange(21).split(3)]


class Buckets(data.Sampler):
    def __iter__(self):
        return iter(UNEVEN)


@pytest.mark.parametrize(
    ("make", "batches"),
    [
        (lambda: DataLoader(Rows(X), batch_sampler=Buckets()), UNEVEN),
        (lambda: DataLoader([X[each] for each in EVEN], batch_size=None), EVEN),
        (lambda: DataLoader(Stream([X[each] for each in EVEN]), batch_size=None), EVEN),
        (lambda: DataLoader(X, batch_size=None, sampler=UNEVEN), UNEVEN),
    ],
    ids=["batch sampler", "items", "stream of items", "indexed by batches"],
)
def test_a_loaders_own_batches_are_dealt_out_whole_at_any_size(tmp_path, make, batches):
    def script(training):
        training.epochs(make(), 2)

    expected = plain(joined([X[each] for each in batches[::2]], [X[each] for each in batches[1::2]]) * 2)
    kill(script, tmp_path, 5)
    assert_close(train(script, tmp_path, workers=1), expected)


def test_a_batch_sampler_resumes_with_the_same_bits(tmp_path):
    class Shuffled(data.BatchSampler):
        pass

    def script(training):
        training.epochs(DataLoader(X, batch_sampler=Shuffled(data.RandomSampler(X), 5, False)))

    assert_right(script, tmp_path, None, kill_at=4)


def test_gather_joins_the_parts_of_ranks_with_many_batches_one_or_none(tmp_path):
    def evaluate():
        run = ddpjob.init(output_dir=tmp_path)
        few, many = run.prepare(DataLoader(range(3), 4), DataLoader(range(5), 2), train=False)
        with pytest.raises(ddpjob.Error, match="pass one list"):
            run.gather(1, 2)
        return run.gather(*few), run.gather(*many), run.gather(), run.gather([torch.ones(1)])

    for results in on_workers(2, evaluate):
        torch.testing.assert_close(results, (torch.arange(3), torch.arange(5), torch.empty(0), [[torch.ones(1)]] * 2))
