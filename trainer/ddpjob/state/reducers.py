"""Keeps DDP averaging the right gradients when a script freezes or thaws parameters during training.

DDP builds its reducer, which all-reduces the gradients, only once, for the parameters that need a gradient then. It
would never average one that thaws later, and it would wait for the gradient of one that is frozen later. So we give it
a new reducer whenever that set changes.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ddpjob.state import buckets
from ddpjob.state.thawing import trainable_as

Flags = tuple[bool, ...]

_ATTRIBUTE = "_ddpjob_reducers"
_requires_grad = operator.attrgetter("requires_grad")


class Reducers:
    def __init__(
        self, wrapper: Any, on_last_gradient: Callable[..., None], make_ddp: Callable[[], None] = lambda: None
    ) -> None:
        """`make_ddp` turns `wrapper` into a DDP model, if all of it was frozen so that it could not be one."""
        # A forward pass of this step may still wait for its gradients. The front end resets this.
        self.is_mid_step = False
        self._wrapper = wrapper
        self._on_last_gradient = on_last_gradient
        self._make_ddp = make_ddp
        ignored = getattr(wrapper, "parameters_to_ignore", ())
        self.parameters = [each for name, each in wrapper.module.named_parameters() if name not in ignored]
        self._averaged = self._averaged_at_first()
        self._was_rebuilt = False
        self._order: buckets.BucketOrder | None = None
        self._hook: Any = None
        with trainable_as(self.parameters, self._averaged):
            self._hook_last_gradient()
        vars(wrapper)[_ATTRIBUTE] = self

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the wrapper, such as a moving average, is not followed."""
        return type(None), ()

    def follow(self) -> None:
        """Before a forward pass that trains. Collective when the script has frozen or thawed something."""
        trained = tuple(map(_requires_grad, self.parameters))
        is_mid_step, self.is_mid_step = self.is_mid_step, True
        if trained == self._averaged or not any(trained):
            return
        if is_mid_step or vars(self._wrapper).get("find_unused_parameters"):
            trained = tuple(map(operator.or_, trained, self._averaged))
        if trained != self._averaged:
            self._rebuild(trained)

    def state_dict(self) -> dict[str, Any] | None:
        if not self._was_rebuilt:
            return None
        return {
            "averaged": "".join("01"[flag] for flag in self._averaged),
            "buckets": self._order and self._order.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Collective. The reducer's layout decides the last bits of its sums."""
        if len(state["averaged"]) == len(self.parameters):
            self._rebuild(tuple(flag == "1" for flag in state["averaged"]))
            if self._order is not None and state["buckets"]:
                self._order.load_state_dict(state["buckets"])

    def _averaged_at_first(self) -> Flags:
        """A script may have frozen or thawed something since it made its own wrapper."""
        if not isinstance(self._wrapper, DistributedDataParallel):
            return (False,) * len(self.parameters)
        ddp: Any = self._wrapper
        trained = tuple(map(_requires_grad, self.parameters))
        count: int = ddp.logger._get_ddp_logging_data().ints_map["num_parameter_tensors"]
        if count == sum(trained):
            return trained
        if count == len(trained):
            return (True,) * count
        held = {id(each) for bucket in ddp.reducer._get_zeros_like_grad_buckets() for each in bucket.parameters()}
        return tuple(id(each) in held for each in self.parameters)

    def _rebuild(self, averaged: Flags) -> None:
        ddp = self._wrapper
        with trainable_as(self.parameters, averaged):
            if isinstance(ddp, DistributedDataParallel):
                _replace_reducer(ddp)
            else:
                self._make_ddp()
            self._hook_last_gradient()
            if self._order is not None:
                self._order.stop()
            self._order = buckets.BucketOrder(ddp) if buckets.matters_for(ddp) and not ddp.static_graph else None
        self._averaged, self._was_rebuilt = averaged, True

    def _hook_last_gradient(self) -> None:
        """The first layer's gradient comes last. What is left of the backward pass is the wait for the other ranks."""
        if self._hook is not None:
            self._hook.remove()
        if (first := next(filter(_requires_grad, self.parameters), None)) is not None:
            self._hook = first.register_post_accumulate_grad_hook(self._on_last_gradient)


def can_follow(wrapper: torch.nn.Module) -> bool:
    """Two of DDP's modes average without the reducer."""
    return not vars(wrapper).get("_use_python_reducer") and not vars(wrapper).get("_delay_all_reduce_params")


def of(wrapper: torch.nn.Module) -> Reducers | None:
    return vars(wrapper).get(_ATTRIBUTE)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def follow(wrapper: torch.nn.Module) -> None:
    if (reducers := of(wrapper)) is not None:
        reducers.follow()


def _replace_reducer(ddp: Any) -> None:
    """As DDP does when it is unpickled."""
    ddp._remove_autograd_hooks()
    parameters, are_sparse = ddp._build_params_for_reducer()
    ddp._ddp_init_helper(parameters, are_sparse, ddp._build_debug_param_to_name_mapping(parameters), ddp.static_graph)
    ddp._has_rebuilt_buckets = False
    if ddp.static_graph:
        ddp.static_graph = False
        ddp._set_static_graph()
    for hook, state in ddp._comm_hooks:
        dist._register_comm_hook(ddp.reducer, state, hook)  # type: ignore[attr-defined]
