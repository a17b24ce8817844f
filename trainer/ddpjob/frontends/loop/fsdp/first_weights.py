"""Gives its first weights to a model that was built on the meta device, without ever holding all of it in memory.

We keep an unsharded twin of the model on the meta device, and initialize one unit of it at a time. A unit is a layer
that FSDP gathers as a whole. Each unit has a seed of its own, and each rank copies its shard from the result. So the
model starts with the same weights at any number of workers.
"""

import contextlib
import copy
import inspect
from collections.abc import Callable, Iterator
from typing import Any, TypeGuard

import torch
from torch import nn

from ddpjob.errors import Error
from ddpjob.state import dtensors


class Twin:
    def __init__(self, model: nn.Module, units: list[str]) -> None:
        """Before `model` is sharded."""
        self._twin = copy.deepcopy(model)
        self._units = units
        # How often the constructor has written each parameter, as far as torch counts that.
        self._writes = {name: each._version for name, each in model.named_parameters()}
        # Parameters that the script has probably meant to start with other values.
        self.doubtful: list[str] = []

    @torch.no_grad()
    def fill(self, model: nn.Module, device: torch.device, seed: Callable[[str], None], is_loaded: bool) -> None:
        """With `is_loaded`, only what no `state_dict` has needs values."""
        blank = {name for name, each in _tensors(model).items() if each.is_meta}
        _allocate(model, device)
        live, loaded = _tensors(model), set(model.state_dict() if is_loaded else ())
        for unit in (*self._units, ""):
            names = [name for name in _tensors(self._twin) if self._unit_of(name) == unit and name in blank]
            if loaded.issuperset(names):
                continue
            with self._in_memory(names, device) as versions:
                seed(unit)
                for module in self._to_initialize(unit):
                    self._initialize(module)
                made = _tensors(self._twin)
                for name in (name for name in names if name not in loaded):
                    _refuse_unset(name, made[name], versions.get(id(made[name])))
                    dtensors.take_part(live[name], made[name])
                    if name in self._writes and (
                        self._writes[name] > made[name]._version or not live[name].requires_grad
                    ):
                        self.doubtful.append(name)

    def _unit_of(self, name: str) -> str:
        return next((unit for unit in self._units if f"{name}.".startswith(f"{unit}.")), "")

    def _to_initialize(self, unit: str) -> list[nn.Module]:
        """Children before their parents, which may set a child's weights once more."""

        def below(module: nn.Module, prefix: str) -> Iterator[nn.Module]:
            for name, child in module.named_children():
                if unit.startswith(f"{prefix}{name}.") or self._unit_of(prefix + name) == unit:
                    yield from below(child, f"{prefix}{name}.")
            yield module

        return list(below(self._twin, ""))

    def _initialize(self, module: Any) -> None:
        for name in ("_reset_parameters", "reset_parameters"):
            if callable(reset := getattr(module, name, None)):
                reset()
        if _takes(for_each := getattr(self._twin, "_init_weights", None), module):  # transformers, and nanoGPT
            for_each(module)
        else:
            for own in (getattr(module, name, None) for name in ("_init_weights", "init_weights")):
                if _takes(own):
                    own()
        for adapter in getattr(module, "lora_A", ()) if hasattr(type(module), "reset_lora_parameters") else ():
            module.reset_lora_parameters(adapter, True)

    @contextlib.contextmanager
    def _in_memory(self, names: list[str], device: torch.device) -> Iterator[dict[int, int]]:
        """Gives each tensor's version, by its id. All others stay on the meta device, where setting them is free."""
        blank = _tensors(self._twin)
        made = {id(each): _unset(each, device) for each in {id(blank[name]): blank[name] for name in names}.values()}
        for name in names:
            _assign(self._twin, name, made[id(blank[name])])
        try:
            yield {id(each): each._version for each in made.values()}
        finally:
            for name in names:
                _assign(self._twin, name, blank[name])


def _takes(method: Any, *arguments: object) -> TypeGuard[Callable[..., None]]:
    try:
        inspect.signature(method).bind(*arguments)
    except (TypeError, ValueError):
        return False
    return True


def _tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    return dict([*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)])


def _assign(model: nn.Module, name: str, tensor: torch.Tensor) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(owner), attribute, tensor)


def _allocate(model: nn.Module, device: torch.device) -> None:
    """As `to_empty`, but a tensor that has values keeps them."""
    model._apply(lambda each: torch.empty_like(each, device=device) if each.is_meta else each.to(device))


def _unset(blank: torch.Tensor, device: torch.device) -> torch.Tensor:
    tensor = torch.full_like(blank, torch.nan if blank.is_floating_point() else 0, device=device)
    return nn.Parameter(tensor, blank.requires_grad) if isinstance(blank, nn.Parameter) else tensor


def _refuse_unset(name: str, tensor: torch.Tensor, first_version: int | None) -> None:
    if tensor.is_meta or (tensor.isnan().any() if tensor.is_floating_point() else tensor._version == first_version):
        raise Error(
            f"the model was built on the meta device, and nothing gives {name} its values. Set them in a method "
            "reset_parameters of its module, or build the model on the CPU."
        )
