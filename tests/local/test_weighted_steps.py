"""A loss that is a mean over tokens, batches that are left out, and a static graph, against one plain process."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import ddpjob
from support.habits import assert_close
from support.trainee import assert_same_bits
from support.waiting import wait_for
from support.workers import Killed, die, on_workers

CHANCE = torch.Generator().manual_seed(0)
TOKENS = torch.randint(10, (26, 12), generator=CHANCE)
LENGTHS = torch.randint(1, 13, (26, 1), generator=CHANCE)
LENGTHS[2:4] = 0  # a whole micro-batch has no tokens
MASK = torch.arange(12) < LENGTHS
GLOBAL_BATCH = 12  # which leaves a last step of two samples


def parts():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(10, 8), nn.Linear(8, 10))
    return model, torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5)


def token_loss(model, x, mask):
    losses = nn.functional.cross_entropy(model(x).transpose(1, 2), x.roll(-1, 1), reduction="none")
    return (losses * mask).sum() / mask.sum()


def plain(every=1, mask=MASK, skipped=()):
    model, optimizer = parts()
    batches = [*zip(TOKENS.split(GLOBAL_BATCH), mask.split(GLOBAL_BATCH), strict=True)] * 2
    for step, batch in enumerate(batches, 1):
        if step not in skipped:
            token_loss(model, *batch).backward()
        if step % every == 0:
            nn.utils.clip_grad_norm_(model.parameters(), 0.3)
            optimizer.step()
            optimizer.zero_grad()
    return model.state_dict()


def training(folder, batch_size=2, die_at=None, every=1, body=None, precision="fp32", **ddp_kwargs):
    def train():
        run = ddpjob.init(output_dir=folder, checkpoint_every_steps=die_at, precision=precision)
        loader = DataLoader(TensorDataset(torch.arange(26), TOKENS, MASK), batch_size)
        model, optimizer, loader = run.prepare(*parts(), loader, global_batch_size=GLOBAL_BATCH, ddp_kwargs=ddp_kwargs)
        for indices, x, mask in run.steps(loader, 6):
            if run.step == die_at:
                wait_for(lambda: list(folder.glob(f"checkpoints/step-{die_at}-*")), "the checkpoint")
                die()
            if body is None:
                run.backward(token_loss(model, x, mask), weight=mask.sum())
            elif body(run, model, indices.tolist(), x, mask) == "continue":
                continue
            if (run.step + 1) % every == 0:
                run.clip_grad_norm_(model.parameters(), 0.3)
                optimizer.step()
                optimizer.zero_grad()
        return run.unwrap(model).state_dict()

    return train


@pytest.mark.parametrize(
    ("workers", "options"),
    [(1, {}), (3, {}), (3, {"batch_size": 4}), (2, {"every": 2, "gradient_as_bucket_view": True})],
)
def test_a_mean_over_tokens_agrees_with_one_process(tmp_path, workers, options):
    assert_close(on_workers(workers, training(tmp_path, **options)), plain(options.get("every", 1)))


def test_a_mean_over_tokens_works_with_a_scaled_loss(tmp_path):
    torch.testing.assert_close(on_workers(2, training(tmp_path, precision="fp16"))[0], plain(), atol=2e-3, rtol=0)


@pytest.mark.parametrize("static_graph", [False, True])
def test_an_accumulating_run_resumes_to_the_same_bits(tmp_path, static_graph):
    calm = on_workers(2, training(tmp_path / "calm", static_graph=static_graph))
    assert_close(calm, plain())
    with pytest.raises(Killed):
        on_workers(2, training(tmp_path / "killed", die_at=4, static_graph=static_graph))
    assert_same_bits(on_workers(2, training(tmp_path / "killed", static_graph=static_graph))[1], calm[0])


def test_a_static_graph_accumulates_a_mean_over_samples(tmp_path):
    def body(run, model, indices, x, mask):
        run.backward(token_loss(model, x, torch.ones_like(mask)))

    assert_close(on_workers(2, training(tmp_path, body=body, static_graph=True)), plain(mask=torch.ones_like(MASK)))


def backward_twice(run, model, indices, x, mask):
    for _ in range(2):
        run.backward(token_loss(model, x, mask), weight=1)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda run, model, _, x, mask: run.backward(model(x).mean(), weight=mask), r"a tensor of shape \[2, 12\]"),
        (lambda run, model, _, x, mask: run.backward(model(x).mean(), weight=-1), "weight=-1"),
        (lambda run, model, _, x, mask: run.backward(model(x).mean(), weight=run.stepped or None), "only some"),
        (backward_twice, "a second run.backward .* Add the losses up"),
    ],
)
def test_a_weight_with_no_meaning_is_refused(tmp_path, body, message):
    with pytest.raises(ddpjob.Error, match=message):
        on_workers(1, training(tmp_path, body=body))


def skipping(sample, after_forward=False):
    def body(run, model, indices, x, mask):
        if sample in indices and not after_forward:
            return "continue"
        loss = token_loss(model, x, mask)
        return "continue" if sample in indices else run.backward(loss, weight=mask.sum())

    return body


def without(*samples):
    return MASK & ~torch.isin(torch.arange(26), torch.tensor(samples))[:, None]


@pytest.mark.parametrize(
    ("workers", "batch_size", "body", "message"),
    [
        (2, 6, skipping(19), "rank 1 has skipped a batch in step 2, and rank 0 waits"),
        (3, 4, skipping(0, after_forward=True), "rank 0 has skipped a batch in step 1, and rank [12] waits"),
        (2, 2, skipping(23), "rank 1 has skipped a batch in step 2: its last micro-batch"),
        (1, 2, skipping(23), "rank 0 has skipped a batch in step 2: its last micro-batch"),
    ],
)
def test_a_skipped_batch_that_others_wait_for_is_named(tmp_path, workers, batch_size, body, message):
    with pytest.raises(ddpjob.Error, match=f"{message}.*weight=0"):
        on_workers(workers, training(tmp_path, batch_size, body=body))


def test_a_weight_of_zero_leaves_a_broken_batch_out(tmp_path):
    def body(run, model, indices, x, mask):
        is_bad = 23 in indices
        run.backward(token_loss(model, x, mask) * (torch.nan if is_bad else 1), weight=0 if is_bad else mask.sum())

    assert_close(on_workers(2, training(tmp_path, body=body)), plain(mask=without(22, 23)))


def test_one_rank_may_skip_a_micro_batch_that_needs_no_collective(tmp_path):
    assert_close(on_workers(2, training(tmp_path, body=skipping(18))), plain(mask=without(18, 19)))


def test_all_ranks_may_skip_a_step_together(tmp_path):
    def body(run, model, indices, x, mask):
        return "continue" if run.step in (1, 5) else run.backward(token_loss(model, x, mask), weight=mask.sum())

    assert_close(on_workers(3, training(tmp_path, body=body)), plain(skipped=(2, 6)))


def protected(folder, skips=lambda index: False, accumulates=False):
    def train():
        dist.init_process_group("gloo")
        (net, optimizer), rank = parts(), dist.get_rank()
        model = nn.parallel.DistributedDataParallel(net, static_graph=accumulates)
        guard = ddpjob.protect(model, optimizer, output_dir=folder)
        for _ in guard(range(2)):
            for index, batch in guard(enumerate(TOKENS.split(GLOBAL_BATCH))):
                if skips(index):
                    continue
                x = batch[rank::2]
                for is_last in (False, True) if accumulates else (True,):
                    with contextlib.nullcontext() if is_last else model.no_sync():
                        (token_loss(model, x, torch.ones_like(x)) / (1 + accumulates)).backward()
                nn.utils.clip_grad_norm_(model.parameters(), 0.3)
                optimizer.step()
                optimizer.zero_grad()
        return net.state_dict()

    return train


def test_under_protect_a_rank_that_skips_alone_is_named_and_all_may_skip_together(tmp_path):
    def is_bad(index):
        return index == 1 and dist.get_rank() == 1

    def is_bad_anywhere(index):
        dist.all_reduce(count := torch.tensor(int(is_bad(index))))
        return bool(count)

    with pytest.raises(ddpjob.Error, match=r"rank 1 has skipped a batch in step 2.*all-reduce the condition"):
        on_workers(2, protected(tmp_path / "alone", is_bad))
    expected = plain(mask=torch.ones_like(MASK), skipped=(2, 5))
    assert_close(on_workers(2, protected(tmp_path / "together", is_bad_anywhere)), expected)


def test_under_protect_a_static_graph_accumulates(tmp_path):
    assert_close(on_workers(2, protected(tmp_path, accumulates=True)), plain(mask=torch.ones_like(MASK)))
