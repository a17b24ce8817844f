"""A training script that is put together from habits by a seed, under `ddpjob.init` and as plain PyTorch."""

import itertools
import multiprocessing
import random
import signal
from dataclasses import dataclass

import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils import data
from torch.utils.data import DataLoader

import ddpjob
from support.waiting import wait_for
from support.workers import die

# In double precision, so that no mistake can hide in rounding. A sample has 3 inputs, and a mask over its 2 tokens.
_CHANCE = torch.Generator().manual_seed(0)
INPUTS = torch.randn(30, 3, generator=_CHANCE, dtype=torch.float64)
MASKS = torch.rand(30, 2, generator=_CHANCE) < 0.7
MASKS[4:9] = False
SAMPLES = torch.cat([INPUTS, MASKS], dim=1)

# A script has one habit of a kind at most. One that is listed twice is chosen twice as often.
KINDS = [
    ["freezes for a while", "thaws all", "adds a group in an epoch", "adds a group in a step"],
    ["shards"] * 4 + ["shards without saying so"],
    ["stream", "batch sampler", "no batch size"],
    ["order with state"],
    ["curriculum", "dataset with state"],
    ["persistent processes"],
    ["accumulates"],
    ["mean over tokens", "mean over tokens", "skips batches without tokens", "skips a step"],
    ["run.steps", "run.steps", "no loader"] * 2 + ["while"],
    ["two loops"],
    ["schedule by step", "schedule by epoch", "plateau"] * 2 + ["unprepared schedule", "local plateau"],
    ["code above the loop"],
    ["static graph", "bucket views"],
    ["keeps zero gradients"],
    ["clips"],
    ["two runs"],
]
_SLOW = ("persistent processes", "two runs")
_NEED_EPOCHS = {
    "adds a group in an epoch",
    "curriculum",
    "schedule by epoch",
    "plateau",
    "local plateau",
    "code above the loop",
}
_NEED_A_LOADER = {*itertools.chain(*KINDS[1:7])}


@dataclass(frozen=True)
class Recipe:
    habits: tuple[str, ...]
    workers: int
    batch_size: int = 2
    samples: int = 17

    @classmethod
    def drawn(cls, chance: random.Random):
        habits = [chance.choice(kind) for kind in KINDS if chance.random() < (0.15 if kind[0] in _SLOW else 0.45)]
        workers, left_out = chance.randint(1, 3), set()
        if {"run.steps", "while"} & {*habits}:
            left_out |= _NEED_EPOCHS
        if "no loader" in habits:
            left_out |= _NEED_A_LOADER
        if workers > 1 and "stream" not in habits:  # each rank would count its own fetches, unlike one process
            left_out.add("dataset with state")
        if {"batch sampler", "no batch size"} & {*habits}:  # they take no global_batch_size
            left_out.add("accumulates")
        kept = tuple(habit for habit in habits if habit not in left_out)
        return cls(kept, workers, chance.randint(2, 3), chance.randint(13, 26))

    def has(self, *habits):
        return any(habit in self.habits for habit in habits)

    @property
    def micro_batches(self):
        return 2 if self.has("accumulates") else 1

    @property
    def global_batch_size(self):
        return self.batch_size * self.workers * self.micro_batches

    @property
    def runs(self):
        return 2 if self.has("two runs") else 1

    @property
    def refusals(self):
        """What an error may say. Without one of these habits, the script must train."""
        several = self.workers > 1
        allowed = {
            "while": "steps outside run.epochs and run.steps",
            "unprepared schedule": "steps and was not prepared",
            "shards without saying so": several and "sharded=True",
            "local plateau": several and "of scheduler 0",
            "skips batches without tokens": (several or self.has("accumulates")) and "has skipped a batch",
        }
        return [words for habit, words in allowed.items() if words and self.has(habit)]

    def shard(self, rank):
        """Rank 0's is the longest by far."""
        if not self.has("shards", "shards without saying so"):
            return SAMPLES[: self.samples]
        return SAMPLES[: self.samples].tensor_split([self.samples // 2, self.samples - 3][: self.workers - 1])[rank]


class Rows(data.Dataset):
    def __init__(self, rows, drifts):
        self.rows, self.drifts, self.level, self.fetched = rows, drifts, 0, 0

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        if self.drifts:
            self.fetched += 1
        rows = self.rows[index].clone()
        rows[..., :3] += self.level / 4 + self.fetched / 100
        return rows


class Order(data.Sampler):
    def __init__(self, length, shuffles):
        self.order, self.generator = list(range(length)), random.Random(1) if shuffles else None

    def __len__(self):
        return len(self.order)

    def __iter__(self):
        if self.generator:
            self.generator.shuffle(self.order)
        return iter(self.order)


class UnevenBatches(data.Sampler):
    def __init__(self, order):
        self.order = order

    def __len__(self):
        return len(self._cut(range(len(self.order))))

    def __iter__(self):
        return iter(self._cut(list(self.order)))

    def _cut(self, indices):
        cuts = [start for start in range(len(indices)) if start % 7 in (0, 2, 6)]
        return [indices[start:stop] for start, stop in itertools.pairwise([*cuts, None])]


class Stream(data.IterableDataset):
    def __init__(self, rows, order):
        self.rows, self.order = rows, order

    def __iter__(self):
        return (self.rows[index] for index in self.order)


class Tally(dict):
    def state_dict(self):
        return dict(self)

    def load_state_dict(self, state):
        self.update(state)


class Script:
    """What the two forms of one run have in common."""

    def __init__(self, recipe, number):
        self.recipe, self.has = recipe, recipe.has
        torch.manual_seed(number)
        self.net = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2)).double()
        adds_a_group = self.has("adds a group in an epoch", "adds a group in a step")
        self.net.requires_grad_(not self.has("thaws all"))
        if adds_a_group:
            self.net[0].requires_grad_(False)
        self.optimizer = torch.optim.AdamW((self.net[2] if adds_a_group else self.net).parameters(), 0.02, eps=1e-3)
        self.scheduler = None
        if self.has("plateau", "local plateau"):
            self.scheduler = lr_scheduler.ReduceLROnPlateau(self.optimizer, factor=0.7, patience=0, threshold=0.5)
        elif self.has("schedule by step", "schedule by epoch", "unprepared schedule"):
            self.scheduler = lr_scheduler.ExponentialLR(self.optimizer, 0.9)
        self.tally, self.generator = Tally(epochs=0), torch.Generator().manual_seed(number)
        self.datasets, self.shift = [], 0.0
        self.loops = [2, 2] if self.has("two loops") else [3]
        if self.has("run.steps", "while", "no loader"):
            self.loops = [5, 4] if self.has("two loops") else [9]

    def loader(self, rank, batch_size, **options):
        rows = Rows(self.recipe.shard(rank), self.has("dataset with state"))
        order = Order(len(rows), self.has("order with state"))
        self.datasets.append(rows)
        if self.has("stream"):
            return DataLoader(Stream(rows, order), batch_size, **options)
        if self.has("batch sampler"):
            return DataLoader(rows, batch_sampler=UnevenBatches(order), **options)
        if self.has("no batch size"):
            return DataLoader(rows, None, sampler=UnevenBatches(order), **options)
        return DataLoader(rows, batch_size, sampler=order if self.has("order with state") else None, **options)

    def drawn_batch(self):
        return SAMPLES[torch.randint(len(SAMPLES), (self.recipe.global_batch_size,), generator=self.generator)]

    def before_epoch(self, loop, epoch):
        if self.has("adds a group in an epoch") and (loop, epoch) == (0, 1):
            self._add_group()
        if self.has("curriculum"):
            for rows in self.datasets:
                rows.level += 1
        if self.has("code above the loop"):
            self.tally["epochs"] += 1
            self.net[2].weight.data.mul_(0.9)
            self.optimizer.param_groups[0]["lr"] *= 0.9
            self.shift = self.tally["epochs"] / 10 + torch.rand((), generator=self.generator).item()

    def train_on(self, batch, step, model, backward, clip):
        if self.has("freezes for a while") and step in (2, 5):
            self.net[0].requires_grad_(step == 5)
        if self.has("thaws all") and step == 2:
            self.net.requires_grad_(True)
        if self.has("adds a group in a step") and step == 2 and len(self.optimizer.param_groups) == 1:
            self._add_group()
        counts_tokens = self.has("mean over tokens", "skips batches without tokens")
        mask = batch[:, 3:] if counts_tokens else torch.ones_like(batch[:, 3:])
        if (self.has("skips a step") and step == 3) or (self.has("skips batches without tokens") and not mask.any()):
            return
        loss = (self.errors(model, batch) * mask).sum() / mask.sum().clamp(min=1)
        if not loss.requires_grad:
            return
        backward(loss, weight=mask.sum() if counts_tokens else None)
        if self.has("clips"):
            clip(self.net.parameters(), 0.3)
        self.optimizer.step()
        self.optimizer.zero_grad(set_to_none=not self.has("keeps zero gradients"))
        if self.has("schedule by step", "unprepared schedule"):
            self.scheduler.step()

    def errors(self, model, batch):
        inputs = batch[:, :3] + self.shift
        return (model(inputs) - inputs[:, :2].sin()).square()

    def after_epoch(self, model, validation, join):
        if self.has("schedule by epoch"):
            self.scheduler.step()
        if self.has("plateau", "local plateau"):
            with torch.no_grad():
                self.scheduler.step(join(*(self.errors(model, batch) for batch in validation)).mean())

    def validation_loader(self):
        """With "plateau", one of three ranks gets no batch."""
        return DataLoader(SAMPLES[-4:], 2 if self.has("plateau") else 1)

    def _add_group(self):
        self.optimizer.add_param_group({"params": self.net[0].requires_grad_(True).parameters(), "lr": 0.01})
        if self.has("plateau", "local plateau"):  # older versions of torch do not follow the groups
            self.scheduler.min_lrs = [0, 0]


def _joined(*parts):
    return torch.cat(parts)


def _groups(batches, size):
    batches = iter(batches)
    return iter(lambda: list(itertools.islice(batches, size)), [])


def in_one_process(recipe, number):
    """The reference, which knows nothing of ddpjob. Returns the weights and the number of steps."""
    script, steps = Script(recipe, number), itertools.count()
    if recipe.has("shards", "shards without saying so"):
        loaders = [script.loader(rank, recipe.batch_size) for rank in range(recipe.workers)]
        per_step = recipe.micro_batches
    else:
        loaders, per_step = [script.loader(0, recipe.batch_size)], recipe.micro_batches * recipe.workers

    def one_pass():
        for groups in itertools.zip_longest(*(_groups(loader, per_step) for loader in loaders), fillvalue=[]):
            yield _joined(*itertools.chain(*groups))

    def train_on(batches):
        for batch in batches:
            script.train_on(
                batch, next(steps), script.net, lambda loss, weight: loss.backward(), nn.utils.clip_grad_norm_
            )

    for loop, length in enumerate(script.loops):
        if recipe.has("run.steps", "while"):
            train_on(itertools.islice((batch for _ in itertools.count() for batch in one_pass()), length))
            continue
        for epoch in range(length):
            script.before_epoch(loop, epoch)
            train_on([script.drawn_batch()] if recipe.has("no loader") else one_pass())
            script.after_epoch(script.net, script.validation_loader(), _joined)
    return script.net.state_dict(), next(steps)


@dataclass(frozen=True)
class Kill:
    """It comes after the commit of `resumes_at`, and before the next one is due. The end of a loop commits too."""

    run: int
    resumes_at: int
    step: int


def under_ddpjob(recipe, folder, kill=None):
    """One worker's whole script. Returns the weights of each run."""
    return [
        _run(recipe, number, folder, kill if kill and kill.run == number else None) for number in range(recipe.runs)
    ]


def _run(recipe, number, folder, kill):
    run = ddpjob.init(output_dir=folder, checkpoint_every_steps=kill.resumes_at if kill else 0)
    script, has = Script(recipe, number), recipe.has
    ddp_kwargs = {"static_graph": has("static graph"), "gradient_as_bucket_view": has("bucket views")}
    model, _ = run.prepare(script.net, script.optimizer, ddp_kwargs=ddp_kwargs)
    if script.scheduler and not has("unprepared schedule"):
        run.prepare(script.scheduler)
    if has("code above the loop"):
        run.register("tally", script.tally)
    loader = None
    if not has("no loader"):
        options = {"num_workers": 1, "persistent_workers": True} if has("persistent processes") else {}
        loader = run.prepare(
            script.loader(run.rank, recipe.batch_size, **options),
            sharded=has("shards"),
            global_batch_size=recipe.global_batch_size if has("accumulates") else None,
        )
    validation = run.prepare(script.validation_loader(), train=False) if has("plateau", "local plateau") else None

    def train_on(batches):
        for batch in batches:
            if kill and run.step == kill.step:
                _die_after_the_commit(run, kill.resumes_at)
            script.train_on(batch, run.step, model, run.backward, run.clip_grad_norm_)

    def after_epoch():
        script.after_epoch(model, validation, _joined if has("local plateau") else run.gather)

    # Functions of their own, since ddpjob allows steps outside its loops in a function that has such a loop too.
    (_while_loop if has("while") else _library_loops)(run, script, loader, train_on, after_epoch)
    return script.net.state_dict()


def _while_loop(run, script, loader, train_on, after_epoch):
    batches, done = itertools.cycle(loader), 0
    while done < sum(script.loops):
        train_on([next(batches)])
        done += 1


def _library_loops(run, script, loader, train_on, after_epoch):
    for loop, length in enumerate(script.loops):
        if script.has("run.steps"):
            train_on(run.steps(loader, length))
            continue
        for epoch in run.epochs(length):
            script.before_epoch(loop, epoch)
            train_on([script.drawn_batch()[run.rank :: run.world_size]] if loader is None else loader)
            after_epoch()


def _die_after_the_commit(run, step):
    patterns = [f"checkpoints/step-{each}-*" for each in range(step, run.step + 1)]
    wait_for(lambda: any(any(run.own_dir.glob(each)) for each in patterns), f"the checkpoint of step {step}")
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for process in multiprocessing.active_children():  # as the agent would
        process.kill()
    run.gather(None)
    die()
