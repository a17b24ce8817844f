"""Keeps a simple loop body correct under gradient accumulation, uneven batches and fp16 loss scaling.

The script calls `backward` and `optimizer.step()` once for each batch. `Stepper` weights each loss, and lets optimizers
and schedulers act only on the last micro-batch of a step. It raises an error for a body that it cannot make correct.
"""

import contextlib
import functools
import types
from collections.abc import Container, Iterable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ddpjob.errors import Error
from ddpjob.frontends.loop import weighting
from ddpjob.frontends.loop.data.plan import Share
from ddpjob.frontends.loop.models import Mode, Prepared, Replicated
from ddpjob.frontends.loop.strangers import Strangers
from ddpjob.session.session import Session
from ddpjob.state import dtensors
from ddpjob.state.weights import parameters_of

_INSTEAD_OF_SKIPPING = (
    "Call run.backward and optimizer.step for every batch. To leave a batch out, give every call a weight: "
    "run.backward(loss, weight=0 if is_bad else number_of_samples)."
)


class Stepper:
    def __init__(self, mode: Mode, session: Session) -> None:
        self.models: list[Prepared] = []
        # Each sharded parameter, by the one that the script has made.
        self.shards: dict[torch.Tensor, torch.Tensor] = {}
        self.scaler = torch.GradScaler(mode.device_type) if mode.half is torch.float16 else None
        # The micro-batch that the loop's body is working on.
        self.share: Share | None = None
        self._mode = mode
        self._session = session
        self._optimizers: list[Optimizer] = []
        self._strangers = Strangers(session, self._optimizers)
        self._weighting = weighting.Weighting(session.group, self._parameters)
        # Whether this step's losses have weights. None before its first backward pass.
        self._has_weights: bool | None = None
        self._last_step_updated = True
        self._batches = 0
        self._undo = contextlib.ExitStack()
        self._weight_hooks: list[Any] = []
        self._why_accumulate: str | None = None
        self._uses_backward = False
        self._ran_backward = False
        self._called: Optimizer | None = None
        self._updated = False
        self._inside_optimizer = False
        self._scale_is_stale = False
        self._unscaled: set[Optimizer] = set()
        # A parameter, and its gradient's version after `backward`: a change shows that the script has touched it.
        self._probe: tuple[torch.Tensor, int] | None = None
        self.optimizer_hook = register_optimizer_step_pre_hook(self._notice_optimizer)

    @property
    def stepped(self) -> bool:
        return self.share is None or self.share.is_last

    @property
    def has_trained(self) -> bool:
        """The body has done a whole step's work on the current batch."""
        return self.stepped and (self._updated or self._ran_backward)

    def begin(self, share: Share, why_accumulate: str | None) -> None:
        """`why_accumulate` says why this job accumulates, or may have to later."""
        self.share, self._why_accumulate, self._ran_backward = share, why_accumulate, False
        self._mode.in_step, self._mode.evaluating, self._mode.saw_gradient = True, False, False
        self._batches += 1
        self._session.lockstep.start()
        for model in self.models:
            if isinstance(model, Replicated):
                model.went_through_ddp = False
        if share.micro_batch == 0:
            self._last_step_updated = self._updated
            self._called, self._updated, self._has_weights = None, False, None
            self._session.extras.end_of_passes()
            self._strangers.check_schedulers()
        if not share.is_last:
            for model in self.models:
                self._undo.enter_context(model.no_sync())
        if share.weight != 1 and not self._uses_backward:
            # A bare `loss.backward()` cannot be weighted at the loss, so it is weighted at the gradients.
            trained = {each for model in self.models for each in model.parameters() if each.requires_grad}
            self._weight_hooks = [each.register_hook(lambda gradient: gradient * share.weight) for each in trained]

    def end(self) -> None:
        is_skipped = not self._ran_backward and not self._mode.saw_gradient
        loses_gradients = self.stepped and self._mode.accumulating
        self._close()
        if is_skipped:
            self._check_skip(loses_gradients)

    def _close(self) -> None:
        self._session.lockstep.passes(str(self._batches))
        self._undo.close()
        self._remove_weight_hooks()
        if self.stepped:
            self._mode.accumulating, self._probe = False, None
            self._update_scale()
        self.share, self._mode.in_step = None, False

    def abandon(self) -> None:
        """The loop was left in mid-step. What it had accumulated must not leak into the next."""
        accumulating = self._mode.accumulating
        self._close()
        self._weighting.end_step()
        self._mode.accumulating, self._probe = False, None
        for model in self.models if accumulating else ():
            model.zero_grad()

    def has_used_gradients(self) -> bool:
        """False while a script accumulates by hand. Gradients are no part of the state, so that is no time to save."""
        return self._updated or not any(
            parameter.grad is not None and bool(dtensors.local(parameter.grad).any())
            for optimizer in self._optimizers
            for group in optimizer.param_groups
            for parameter in group["params"]
        )

    def backward(self, loss: torch.Tensor, weight: Any = None, **options: Any) -> None:
        is_first = self._has_weights is None
        self._check_weights(weight is not None)
        self._uses_backward = self._ran_backward = True
        self._remove_weight_hooks()
        if self._mode.accumulating and self._gradients_were_touched():
            raise Error(
                "gradients were changed between two micro-batches of one step. Clip with run.clip_grad_norm_, call "
                "zero_grad on what run.prepare returned, and put any other change under `if run.stepped`."
            )
        if weight is not None:
            loss = self._weighted(loss, weighting.checked(weight), is_first)
        elif self.share is not None and self.share.weight != 1:
            loss = loss * self.share.weight
        if self.scaler is not None:
            self._update_scale()
            loss = self.scaler.scale(loss)
        loss.backward(**options)
        self._mode.own_time.resume()
        self._remove_weight_hooks()
        if self.stepped:
            self._weighting.end_step()
        self._mode.accumulating, self._probe = not self.stepped, None
        if self._mode.accumulating or self.scaler is not None:
            parameters = (each for model in self.models for each in model.parameters())
            self._probe = next(((each, each.grad._version) for each in parameters if each.grad is not None), None)

    def clip_grad_norm_(
        self, parameters: Iterable[torch.Tensor] | torch.Tensor, max_norm: float, norm_type: float
    ) -> torch.Tensor:
        if not self.stepped:
            return torch.zeros(())
        parameters = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        if self.scaler is not None:
            clipped, self._probe = set(parameters), None
            for optimizer in self._optimizers:
                owns = any(each in clipped for group in optimizer.param_groups for each in group["params"])
                if owns and optimizer not in self._unscaled:
                    self.scaler.unscale_(optimizer)
                    self._unscaled.add(optimizer)
                    self._scale_is_stale = True
        norm: Any = torch.nn.utils.clip_grad_norm_(
            [self.shards.get(each, each) for each in parameters], max_norm, norm_type
        )
        return torch.as_tensor(norm.full_tensor() if dtensors.is_dtensor(norm) else norm)

    def adopt_optimizer(self, optimizer: Optimizer) -> None:
        """Changes it in place, so that a scheduler's reference to it stays right."""
        if optimizer in self._optimizers:
            raise Error("this optimizer is prepared already. Give it to run.prepare once.")
        self._optimizers.append(optimizer)
        if self.shards:
            _repoint(optimizer, self.shards)
        real_step, real_zero_grad = optimizer.step, optimizer.zero_grad

        @functools.wraps(real_step)  # which keeps the mark that a scheduler has put on it
        def step(_: Optimizer, *arguments: Any, **options: Any) -> Any:
            if self._inside_optimizer:  # the scaler calling back
                return real_step(*arguments, **options)
            self._mode.own_time.resume()  # after a bare `loss.backward()`
            self._check_script(optimizer)
            if not self.stepped:
                return None
            self._check_gradients(optimizer)
            self._session.extras.end_of_passes()
            if self.share is None:
                self._strangers.check_schedulers()
            self._inside_optimizer, self._updated, self._probe = True, True, None
            try:
                if self.scaler is None:
                    return real_step(*arguments, **options)
                self._scale_is_stale = True
                optimizer._opt_called = True  # type: ignore[attr-defined]  # or a skipped step makes a scheduler warn
                return self.scaler.step(optimizer, *arguments, **options)
            finally:
                self._inside_optimizer = self._mode.accumulating = False

        def zero_grad(*arguments: Any, **options: Any) -> None:
            if not self._mode.accumulating:
                real_zero_grad(*arguments, **options)

        del step.__wrapped__  # `inspect.signature` would drop one parameter too many
        vars(optimizer).update(step=types.MethodType(step, optimizer), zero_grad=zero_grad)

    def trains_any_of(self, parameters: Container[torch.Tensor]) -> bool:
        return any(each in parameters for optimizer in self._optimizers for each in parameters_of(optimizer))

    def move_optimizer_state(self) -> None:
        """Some optimizers make their state when they are built, which may be before their model was moved."""
        for optimizer in self._optimizers:
            held = (
                (key, value)
                for key, state in optimizer.state.items()
                if isinstance(state, dict)
                for value in state.values()
            )
            if any(torch.is_tensor(value) and value.dim() and value.device != key.device for key, value in held):
                optimizer.load_state_dict(optimizer.state_dict())

    def adopt_scheduler(self, scheduler: Any) -> None:
        """Through its class, since all that is set on a scheduler ends up in its state dict."""
        base = type(scheduler)
        if getattr(base, "ddpjob_prepared", False):
            raise Error("this scheduler is prepared already. Give it to run.prepare once.")

        def step(instance: Any, *arguments: Any, **options: Any) -> None:
            if self.stepped:
                base.step(instance, *arguments, **options)

        scheduler.__class__ = type(base.__name__, (base,), {"step": step, "ddpjob_prepared": True})

    def _parameters(self) -> list[torch.Tensor]:
        own = (each for model in self.models for each in model.parameters())
        return list(dict.fromkeys([*own, *(each for one in self._optimizers for each in parameters_of(one))]))

    def _weighted(self, loss: torch.Tensor, weight: weighting.Weight, is_first: bool) -> torch.Tensor:
        if self.share is not None and not self.share.weight:  # a stand-in
            weight = 0.0
        if is_first and not self.stepped:
            self._weighting.begin_step(has_old_gradients=not self._last_step_updated)
        has_static_graph = any(isinstance(model, Replicated) and model.static_graph for model in self.models)
        averages = self.stepped or has_static_graph or self._mode.is_sharded
        self._mode.own_time.pause()
        factor = self._weighting.factor(weight, averages)
        self._mode.own_time.resume()
        self._weight_hooks = self._weighting.mute_if_empty(
            weight, [each for model in self.models for each in model.gathered_parameters()]
        )
        return loss * factor.to(loss.device, torch.promote_types(loss.dtype, torch.float32))

    def _check_weights(self, has_weight: bool) -> None:
        before, self._has_weights = self._has_weights, has_weight
        if self.share is None or self._why_accumulate is None or before is None:
            return
        if self._ran_backward and (before or has_weight):
            raise self._cannot_accumulate("a second run.backward beside one with weight=", "Add the losses up")
        if before != has_weight:
            raise Error("run.backward got weight= for only some micro-batches of a step. Give it in every call.")

    def _check_skip(self, loses_gradients: bool) -> None:
        """The body has run no backward pass. That is fine if all ranks agree, or if no collective was due."""
        session = self._session
        where = f"rank {session.group.rank} has skipped a batch in step {session.cursor.step + 1}"
        if loses_gradients:
            raise Error(f"{where}: its last micro-batch, which must use the gradients so far. {_INSTEAD_OF_SKIPPING}")
        has_collectives = self._mode.is_sharded or any(isinstance(model, Replicated) for model in self.models)
        if has_collectives and (waiting := session.lockstep.rank_left_waiting()) is not None:
            raise Error(f"{where}, and rank {waiting} waits for it. {_INSTEAD_OF_SKIPPING}")

    def _check_script(self, optimizer: Optimizer) -> None:
        if self.scaler is not None and not self._uses_backward:
            raise Error("precision='fp16' must scale the loss. Call run.backward(loss) instead of loss.backward().")
        if self._mode.is_sharded and not self._uses_backward:
            raise Error(
                "strategy='fsdp' must weigh uneven batches. Call run.backward(loss) instead of loss.backward()."
            )
        if self.share is None or self._why_accumulate is None:
            return
        if not self._ran_backward and self._uses_backward and not self._mode.saw_gradient:
            session = self._session
            raise Error(
                f"rank {session.group.rank} has called optimizer.step() without run.backward in step "
                f"{session.cursor.step + 1}, and {self._why_accumulate}. {_INSTEAD_OF_SKIPPING}"
            )
        if not self._ran_backward:
            raise self._cannot_accumulate("a bare loss.backward()", "Call run.backward(loss) instead")
        if self._called not in (None, optimizer):
            raise self._cannot_accumulate("a second optimizer", "Use one optimizer with several parameter groups")
        self._called = optimizer

    def _check_gradients(self, optimizer: Optimizer) -> None:
        if self.scaler is not None and self._gradients_were_touched(cleared_counts=False):
            raise Error("precision='fp16' scales gradients until the step, so clip them with run.clip_grad_norm_.")
        for model in self.models:
            if isinstance(model, Replicated) and not model.went_through_ddp:
                owned = {each for group in optimizer.param_groups for each in group["params"]}
                if any(each in owned and each.grad is not None and each.grad.any() for each in model.parameters()):
                    raise Error(
                        f"the gradients of {type(model.module).__name__} were not averaged over the workers. Compute "
                        "the loss by calling the model that run.prepare returned, and not one of its methods or parts."
                    )

    def _gradients_were_touched(self, cleared_counts: bool = True) -> bool:
        if self._probe is None:
            return False
        gradient, version = self._probe[0].grad, self._probe[1]
        return cleared_counts if gradient is None else gradient._version != version

    def _notice_optimizer(self, optimizer: Optimizer, *_: Any) -> None:
        if self._inside_optimizer or optimizer in self._optimizers or self._session.is_closed:
            return
        name = f"the optimizer {type(optimizer).__name__}, which was not prepared,"
        if self.share is not None and self._why_accumulate is not None:
            raise self._cannot_accumulate(name, "Give it to run.prepare")
        if self.share is not None and self.scaler is not None:
            raise Error(f"{name} would step on gradients that precision='fp16' has scaled. Give it to run.prepare.")
        self._strangers.optimizer_steps(optimizer)

    def _cannot_accumulate(self, what: str, fix: str) -> Error:
        return Error(
            f"{self._why_accumulate}, and {what} cannot accumulate gradients. {fix}, or prepare the loader with "
            "accumulate=False, which lets the global batch follow the job's size."
        )

    def _update_scale(self) -> None:
        """Not right after an optimizer's step: a second optimizer may still hold gradients of the old scale."""
        if self.scaler is not None and self._scale_is_stale:
            self.scaler.update()
            self._scale_is_stale = False
            self._unscaled.clear()

    def _remove_weight_hooks(self) -> None:
        while self._weight_hooks:
            self._weight_hooks.pop().remove()


def _repoint(optimizer: Optimizer, shards: dict[torch.Tensor, torch.Tensor]) -> None:
    """For an optimizer that was made before its model was sharded. `shards` are by the parameter that each replaces."""
    for group in optimizer.param_groups:
        group["params"] = [shards.get(each, each) for each in group["params"]]
    for old in [each for each in optimizer.state if each in shards]:
        new, state = shards[old], optimizer.state.pop(old)
        for name, value in state.items():
            if torch.is_tensor(value) and value.is_meta:
                raise Error(f"this {type(optimizer).__name__} has state on the meta device. Make it after run.prepare.")
            if torch.is_tensor(value) and value.shape == new.shape:
                state[name] = dtensors.take_part(dtensors.empty_like(new, value.dtype), value)
        optimizer.state[new] = state
