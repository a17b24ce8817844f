"""One rank's state as pieces. A piece is the block of a tensor that this rank holds, which may be all of it."""

import enum
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch

from ddpjob.errors import Error
from ddpjob.state import configs, dtensors, trees, weights, zero
from ddpjob.state.capture import DIRECT_OPTIMIZERS, first_non_finite
from ddpjob.state.keys import FIRST_MODEL, Key, Kind


class Role(enum.Enum):
    """It says what it means if two ranks have different values in one place."""

    # Replicas have drifted apart, if those ranks train the same modules.
    WEIGHT = enum.auto()
    OPTIMIZER = enum.auto()
    # State that an optimizer keeps in a plain tensor for a sharded parameter. It cannot be cut anew.
    LOCAL = enum.auto()
    # A buffer, or a part of a small object. At another size the lowest rank's counts.
    OTHER = enum.auto()


class Piece(NamedTuple):
    name: str
    role: Role
    dtype: torch.dtype
    # Of the whole tensor.
    shape: tuple[int, ...]
    offsets: tuple[int, ...]
    extent: tuple[int, ...]
    is_dtensor: bool
    # The first name of a tensor that has several, as tied weights do.
    stored_as: str


def is_sharded(items: Collection[Any]) -> bool:
    """Of models and optimizers."""
    tensors = (each for item in items if isinstance(item, torch.nn.Module) for each in weights.own_state(item).values())
    return any(map(zero.is_zero, items)) or any(map(dtensors.is_dtensor, tensors))


class Pieces:
    """It refers to the live tensors."""

    def __init__(self, objects: Mapping[Key, Any], rank: int) -> None:
        self.pieces: list[Piece] = []
        self.tensors: dict[str, torch.Tensor] = {}
        # By key, what `state.pt` says of each object.
        self.objects: dict[str, dict[str, Any]] = {}
        # The lowest rank that trains the same modules as this one.
        self.stage = rank
        self._names: dict[int, str] = {}
        self._trained: set[str] = set()
        self._weights_show_nan = True
        # All at once, so that no tensor is freed and its id used again.
        states = {
            key: weights.own_state(item) if key.kind is Kind.MODEL else zero.state_dict(item)
            for key, item in objects.items()
        }
        for key, item in objects.items():
            self._add(key, item, states[key])

    def first_non_finite(self, thorough: bool) -> str | None:
        roles = [Role.WEIGHT, *([Role.OPTIMIZER, Role.LOCAL] if thorough or not self._weights_show_nan else [])]
        names = (each.name for each in self.pieces if each.role in roles and each.name in self.tensors)
        return first_non_finite([(name, self.tensors[name], name in self._trained) for name in names])

    def _add(self, key: Key, item: Any, state: dict[str, Any]) -> None:
        found: dict[str, torch.Tensor] = {}
        rest = trees.split(state, key.prefix, found, str(key))
        described = {
            "class": type(zero.inner(item)).__name__,
            "file": "",
            "state": rest,
            "is_partial": zero.is_zero(item),
        }
        self.objects[str(key)] = described | ({"configs": configs.files_of(item)} if key == FIRST_MODEL else {})
        roles = self._roles_in_optimizer(item) if key.kind is Kind.OPTIMIZER else {}
        for name, tensor in found.items():
            is_weight = key.kind is Kind.MODEL and isinstance(tensor, torch.nn.Parameter)
            role = Role.WEIGHT if is_weight else roles.get(id(tensor), Role.OTHER)
            own, stored_as = dtensors.local(tensor), self._names.setdefault(id(tensor), name)
            if is_dtensor := own is not tensor:
                self.stage = min(self.stage, dtensors.first_rank(tensor))
            if stored_as == name:
                self.tensors[name] = own.detach()
            if tensor.requires_grad:
                self._trained.add(name)
            place = tuple(tensor.shape), dtensors.offsets_of(tensor), tuple(own.shape)
            self.pieces.append(Piece(name, role, tensor.dtype, *place, is_dtensor, stored_as))

    def _roles_in_optimizer(self, optimizer: Any) -> dict[int, Role]:
        inner, roles = zero.inner(optimizer), {}
        self._weights_show_nan &= type(inner) in DIRECT_OPTIMIZERS
        for parameter, values in inner.state.items():
            for name, value in values.items() if isinstance(values, dict) else ():
                if dtensors.is_dtensor(value):
                    _refuse_unlike(value, parameter, f"{name} of {type(inner).__name__}")
                is_local = dtensors.is_dtensor(parameter) and not dtensors.is_dtensor(value)
                roles[id(value)] = Role.LOCAL if is_local else Role.OPTIMIZER
        return roles


def _refuse_unlike(value: Any, parameter: Any, name: str) -> None:
    if (value.shape, value.placements) != (parameter.shape, getattr(parameter, "placements", None)):
        raise Error(
            f"{name} is a DTensor with another shape or other placements than its parameter, and ddpjob could not "
            "make it again on a resume. Use an optimizer whose state is like its parameters, such as AdamW or SGD."
        )
