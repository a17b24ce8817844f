import pytest
from hypothesis import given
from hypothesis import strategies as st

from ddpjob.frontends.loop import seeds
from ddpjob.frontends.loop.data.plan import Split

lengths, batches, workers = st.integers(1, 300), st.integers(1, 12), st.integers(1, 9)


def steps_of(length, batch, global_batch, size, position=0, drop_last=False):
    """Each step's shares on all ranks, by where the step ends."""
    steps = {}
    for rank in range(size):
        for share in Split(batch, global_batch, drop_last, rank, size).training_shares(length, position):
            steps.setdefault(share.step_end, []).append(share)
    return list(steps.values())


def positions(shares):
    return sorted(position for share in shares if share.weight for position in range(share.start, share.stop))


@given(lengths, batches, st.integers(1, 40), st.lists(st.tuples(workers, st.integers(0, 9)), max_size=4), workers)
def test_every_sample_counts_once_in_the_same_step_through_any_resumes(length, batch, global_batch, legs, last_size):
    done, position = [], 0
    for size, count in [*legs, (last_size, length)]:
        for shares in steps_of(length, batch, global_batch, size, position)[:count]:
            done.append(positions(shares))
            position = shares[0].step_end
    assert done == [list(range(start, min(length, start + global_batch))) for start in range(0, length, global_batch)]


@given(lengths, batches, st.integers(1, 40), workers, st.booleans())
def test_ranks_stay_in_step_and_their_weights_make_the_mean(length, batch, global_batch, size, drop_last):
    steps = steps_of(length, batch, global_batch, size, drop_last=drop_last)
    assert len(steps) == Split(batch, global_batch, drop_last, 0, size).steps_in(length)
    for shares in steps:
        count = len(positions(shares))
        assert count == global_batch or not drop_last
        assert sum(share.is_last for share in shares) == size
        assert len(shares) == size * (1 + max(share.micro_batch for share in shares))
        for share in shares:
            assert 0 < share.stop - share.start <= batch
            assert share.stop <= length
            assert share.stop - share.start > 1 or batch < 3 or count == 1
            assert share.weight / size == pytest.approx(share.samples / count)


@given(st.integers(0, 300), batches, workers)
def test_evaluation_has_the_batches_of_one_process_in_their_order(length, batch, size):
    shares = [
        share for rank in range(size) for share in Split(batch, batch, False, rank, size).evaluation_shares(length)
    ]
    assert [(each.start, each.stop) for each in shares] == [
        (n, min(length, n + batch)) for n in range(0, length, batch)
    ]


def test_derived_seeds_never_change_since_stored_runs_resume_by_them():
    assert seeds.derive(7, "step", 12, 1, 0) == 36481613929381566
