"""Carries out the methods of `Run` in an ordinary worker, which trains one replica or one shard of a model.

`hogwild/process.py` does the same for a Hogwild process.
"""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from ddpjob.errors import Error, whole
from ddpjob.frontends.loop import export, models, seeds
from ddpjob.frontends.loop.data import sameness
from ddpjob.frontends.loop.data.loaders import EvaluationLoader, Loader, ShardedLoader, TrainingLoader
from ddpjob.frontends.loop.epoch_notes import EpochNotes
from ddpjob.frontends.loop.loop import Loop
from ddpjob.frontends.loop.stepper import Stepper
from ddpjob.session import loading
from ddpjob.session.session import Session
from ddpjob.state import buckets, reducers, zero
from ddpjob.state.buffers import Buffers
from ddpjob.state.keys import Kind
from ddpjob.wire.settings import JobSettings


class Worker:
    def __init__(self, session: Session, precision: str, settings: JobSettings, shards: bool) -> None:
        group = self._group = session.group
        self.session = session
        self.rank, self.world_size = group.rank, group.size
        self.mode = models.Mode(group.device.type, models.PRECISIONS[precision], session.stopwatch.own_time, shards)
        if shards:
            session.use_shards()
        self.body = Stepper(self.mode, session)
        self._notes = EpochNotes(session, self.body.models)
        self.loop = Loop(session, self.body, group.rank, self.seed, self._notes)
        session.has_open_loop = lambda: self.loop.running
        session.at_end.callback(self.body.optimizer_hook.remove)
        self._min_size = min(group.size, settings.min_nodes * group.local_size if settings.min_nodes else group.size)
        self._evaluating: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
        self._init_from = None if session.is_resuming else settings.init_from
        if group.size != session.cursor.full_size:
            session.admit(
                f"the run began with {session.cursor.full_size} worker(s), and {group.size} now train. Its steps have "
                "the same samples, but sums, dropout and batch norm differ",
                is_news=False,
            )
        if self.body.scaler is not None:
            session.track(Kind.SCALER, self.body.scaler)

    def seed(self, *key: int | str) -> None:
        seeds.seed_all(self._group.devices, self.session.cursor.seed, *key)

    def prepare(
        self,
        *objects: Any,
        global_batch_size: int | None,
        train: bool,
        accumulate: bool,
        sharded: bool,
        sync_batch_norm: bool,
        ddp_kwargs: Mapping[str, Any] | None,
    ) -> list[Any]:
        if global_batch_size is not None:
            global_batch_size = whole("global_batch_size", global_batch_size, 1)
        if not isinstance(accumulate, bool):
            raise Error(f"accumulate={accumulate!r} must be True or False. Use global_batch_size to set the amount.")
        if not isinstance(sharded, bool):
            raise Error(f"sharded={sharded!r} must be True or False. It says that each rank's loader has its own data.")
        prepared = list(objects)
        if any(map(zero.is_zero, objects)):
            if self.mode.is_sharded:
                raise Error(
                    "strategy='fsdp' shards the optimizer's state already. Use a plain optimizer, and not ZeRO."
                )
            self.session.use_shards()
        # Models first, since an optimizer's state is loaded onto its parameters' device.
        for index in sorted(range(len(objects)), key=lambda index: not isinstance(objects[index], torch.nn.Module)):
            item = objects[index]
            if isinstance(item, torch.nn.Module):
                prepared[index] = self.prepare_model(item, sync_batch_norm, ddp_kwargs or {})
            elif isinstance(item, Optimizer):
                self.body.adopt_optimizer(item)
                self.session.track(Kind.OPTIMIZER, item)
            elif isinstance(item, DataLoader):
                prepared[index] = self._prepare_loader(item, global_batch_size, train, accumulate, sharded)
            elif all(hasattr(item, name) for name in ("optimizer", "step", "state_dict", "load_state_dict")):
                self.body.adopt_scheduler(item)
                self.session.track(Kind.SCHEDULER, item)
            elif item is not None:
                raise Error(
                    f"run.prepare takes models, optimizers, schedulers and DataLoaders, and got a "
                    f"{type(item).__name__}. Anything else with a state_dict goes to run.register."
                )
        self.body.move_optimizer_state()
        return prepared

    def prepare_model(self, model: torch.nn.Module, sync_batch_norm: bool, ddp_kwargs: Mapping[str, Any]) -> Any:
        session, group = self.session, self._group
        if sync_batch_norm and len(group.devices) > 1:
            raise Error("strategy='data_parallel' cannot synchronize batch norm. Use strategy='ddp' for that.")
        model = models.checked(model, group.device, sync_batch_norm, session.log)
        if self.mode.is_sharded:
            return self._prepare_sharded(model, ddp_kwargs)
        model = models.place(model, group.device)
        if (source := self._init_from) and not session.registry.count(Kind.MODEL):
            loading.start_from(source, model, session)
        session.track(Kind.MODEL, model)
        if session.registry.restores_at_once:
            ddp_kwargs = {**models.options_when_restored(model), **ddp_kwargs}
        wrapped = models.wrap(model, group, self.mode, ddp_kwargs, session.log)
        self.body.models.append(wrapped)
        session.extras.follow_thawing(model)
        if (followed := reducers.of(wrapped)) is not None:
            session.extras.reducers.append(followed)
        if isinstance(wrapped, models.Replicated):
            session.track_wrapper(wrapped)
        elif group.size > 2 and ddp_kwargs.get("static_graph"):  # it is all frozen, and may thaw
            session.admit(buckets.STATIC_GRAPH)
        if group.size > 1 and any(True for _ in model.buffers()):
            # A frozen model has no DDP around it. Its buffers count as rank 0's, as they do in a checkpoint.
            follow_rank_0 = ddp_kwargs.get("broadcast_buffers") is not False  # it may thaw
            if isinstance(wrapped, models.Replicated):
                follow_rank_0 = wrapped.broadcast_buffers
            session.track(Kind.BUFFERS, Buffers(model, follow_rank_0))
        return wrapped

    def register(self, name: str, item: Any) -> None:
        self.session.track(Kind.REGISTERED, item, name)

    def report(self, values: Mapping[str, Any]) -> None:
        if self.body.share is None or self.body.share.weight or self.mode.evaluating:
            self.session.report(values)

    def gather(self, *parts: Any) -> Any:
        self.session.counters.note_progress()
        tensors = [torch.atleast_1d(part.detach()) for part in parts if isinstance(part, torch.Tensor)]
        if len(parts) == 1 and not tensors:
            return self._group.exchange(parts[0])
        if len(tensors) < len(parts):
            raise Error("run.gather(*parts) joins tensors. To gather other objects, pass one list: run.gather(parts).")
        # `cat` copies, and a pickled view would carry all of its storage along.
        ranks = self._group.exchange(tensors and [torch.cat(tensors).cpu(), tensors[0].is_cpu])
        given = [each for each in ranks if each] or [[torch.empty(0), True]]
        joined = torch.cat([tensor for tensor, _ in given if len(tensor)] or given[0][:1])
        return joined.to(tensors[0].device if tensors else "cpu" if given[0][1] else self._group.device)

    def save(self, name: str | None) -> None:
        self.session.save(name, self.loop.running)

    def export(self, model: torch.nn.Module, path: str | os.PathLike[str], example: Any) -> Path:
        session, target = self.session, self.session.shared_dir / path
        export.check(target, example, self.mode.is_sharded)
        if session.is_resuming and self.loop.loops_begun:  # an earlier attempt has exported the weights of that time
            return target
        if self.mode.is_sharded:
            session.meet("run.export")
        with session.busy(3600):
            turn = f"export {target.name} {session.cursor.step}"  # nodes may have the output folder at different paths
            if self.mode.is_sharded:
                export.write_sharded(models.unwrap(model), target, self._group.is_main)
                self._group.main_first(turn, lambda: None)
            else:
                self._group.main_first(
                    turn, lambda: export.write(models.unwrap(model), target, example, self._group.device)
                )
        return target

    def _prepare_sharded(self, model: torch.nn.Module, ddp_kwargs: Mapping[str, Any]) -> models.Prepared:
        from ddpjob.frontends.loop.fsdp import preparing, sharded  # FSDP takes a while to import

        session = self.session
        if ddp_kwargs:
            raise Error(
                "strategy='fsdp' takes no ddp_kwargs. To choose FSDP's options, call fully_shard yourself first."
            )
        if next(model.parameters(), None) is None:
            raise Error(
                "this model has no parameters to shard. Move it to run.device, and leave it out of run.prepare."
            )
        source = None if session.registry.count(Kind.MODEL) else self._init_from
        with session.busy(3600):
            self.body.shards |= preparing.shard(model, session, bool(source) or session.registry.restores_at_once)
        if self.body.trains_any_of(self.body.shards):
            raise Error("this model's optimizer was prepared before it. Prepare the model first, or both in one call.")
        if source:
            loading.start_from(source, model, session)
        session.track(Kind.MODEL, model)
        self.body.models.append(wrapped := sharded.Sharded(model, self.mode, session.course))
        session.extras.follow_thawing(model)
        if any(True for _ in model.buffers()):
            session.track(Kind.BUFFERS, Buffers(model))
        self._evaluating = functools.partial(sharded.evaluating, self.body.models, self._group)
        return wrapped

    def _prepare_loader(
        self, original: DataLoader[Any], global_batch_size: int | None, train: bool, accumulate: bool, sharded: bool
    ) -> Loader:
        session, group = self.session, self._group
        if group.size > 1 and not sharded:
            was_compared = session.is_resuming and group.size == session.cursor.full_size
            with session.busy(sameness.PROBE_SECONDS):
                sameness.refuse_different(original, group, may_fetch=not was_compared)
        loader: Loader
        if train:
            kind, sizes = ShardedLoader if sharded else TrainingLoader, (session.cursor.full_size, self._min_size)
            loader = kind(original, group, self.loop.training_pass, global_batch_size, accumulate, sizes, session)
            session.track(Kind.LOADER, loader)
        else:
            loader = EvaluationLoader(original, group, self._evaluation_pass, sharded)
        if not self.loop.running:  # a resume would not make the earlier epochs' loaders again
            self._notes.add(loader)
        return loader

    def _evaluation_pass(self, loader: EvaluationLoader) -> Iterator[Any]:
        session, cursor = self.session, self.session.cursor
        with torch.no_grad():
            for model in self.body.models:  # only rank 0's batch-norm statistics are the job's
                for buffer in model.buffers() if getattr(model, "broadcast_buffers", False) else ():
                    self._group.broadcast(buffer.data, 0)
        with self._evaluating():
            try:
                for share, batch in loader.batches(cursor.seed):
                    session.counters.note_progress()
                    session.work()
                    self.seed("evaluation", cursor.step, share.start)
                    self.mode.evaluating = True
                    yield batch
            finally:
                self.mode.evaluating = False
        self.seed("evaluated", cursor.step, self.rank)
