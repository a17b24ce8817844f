"""Collects a run's replicated state at one moment, ready to be written to a snapshot or a checkpoint.

The result, a `Capture`, copies no tensor. It refers to the live ones, sorted by the file that each goes into, and holds
the small rest of the state as bytes.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from types import MappingProxyType
from typing import Any

import torch

from ddpjob.state import configs, layout, trees, weights
from ddpjob.state.cursor import Cursor
from ddpjob.state.frozen import FrozenPart, History
from ddpjob.state.keys import FIRST_MODEL, Key, Kind
from ddpjob.storage.manifest import FROZEN_LIST, MODEL_FILE, STATE_FILE, frozen_list
from ddpjob.storage.stamps import Contents

OPTIMIZER_FILE = "optimizer.safetensors"
REGISTERED_FILE = "registered.safetensors"
# The only way in that wrote format 1.
FIRST_CALL = "ddpjob.init"

_SUMMABLE = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
# Each step of these takes all of the state into the weights.
DIRECT_OPTIMIZERS = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW)


@dataclass(frozen=True)
class Capture:
    tensors: dict[str, dict[str, torch.Tensor]]
    rest: bytes
    # A NaN in an optimizer's state is in the weights too, so a look at a third of the state finds it.
    weights_show_nan: bool
    # It names the files that hold the frozen weights. Empty if the capture has all weights.
    frozen_list: bytes = b""
    # Spent on work that the next snapshot will not repeat.
    set_up_seconds: float = 0.0
    rest_file: str = STATE_FILE

    @property
    def small_files(self) -> dict[str, bytes]:
        return {self.rest_file: self.rest, **({FROZEN_LIST: self.frozen_list} if self.frozen_list else {})}

    def contents(self) -> Contents:
        small = {name: [data] for name, data in self.small_files.items()}
        return {**{name: layout.chunks(tensors) for name, tensors in self.tensors.items()}, **small}

    def first_non_finite(self, thorough: bool) -> str | None:
        skipped = [REGISTERED_FILE, *([OPTIMIZER_FILE] if self.weights_show_nan and not thorough else [])]
        checked = [
            (key if name != OPTIMIZER_FILE else f"optimizer {key}", tensor, tensor.requires_grad)
            for name, tensors in self.tensors.items()
            if name not in skipped
            for key, tensor in tensors.items()
        ]
        return first_non_finite(checked)


def first_non_finite(tensors: Sequence[tuple[str, torch.Tensor, bool]]) -> str | None:
    """Each comes with its name, and whether it is trained. Any other, such as a mask, may be infinite but never NaN."""
    checked = [each for each in tensors if each[1].dtype in _SUMMABLE]
    # One sum is the cheapest test there is. It can overflow, so a second look decides.
    for (name, tensor, is_trained), total in zip(checked, _sums([each[1] for each in checked]), strict=True):
        if not math.isfinite(total):
            bounds = [float(bound) for bound in tensor.aminmax()]
            if any(math.isnan(bound) or (is_trained and math.isinf(bound)) for bound in bounds):
                return name
    return None


def _sums(tensors: list[torch.Tensor]) -> list[float]:
    """With one wait for each GPU, and not one for each tensor."""
    by_device = {
        device: iter(torch.stack([each.sum() for each in tensors if each.device == device]).tolist())
        for device in {each.device for each in tensors}
    }
    return [next(by_device[each.device]) for each in tensors]


def capture(
    cursor: Cursor,
    objects: Mapping[Key, Any],
    lines: str = "",
    call: str = FIRST_CALL,
    frozen: Mapping[Key, FrozenPart] = MappingProxyType({}),
    set_up_seconds: float = 0.0,
    extras: Mapping[str, Any] = MappingProxyType({}),
    states: Mapping[Key, Any] | None = None,
) -> Capture:
    """`lines` are those of metrics.jsonl that may not be on the volume yet. `call` is the script's way in.

    `states` are what the objects had at an earlier moment, to be taken in place of what they have now.
    """
    files: dict[str, dict[str, torch.Tensor]] = {MODEL_FILE: {}, OPTIMIZER_FILE: {}}
    stored = {}
    for key, item in objects.items():
        file, path = _place_of(key)
        state = state_of(key, item) if states is None else states[key]
        if key in frozen:
            state |= {name: each.as_stored() for name, each in frozen[key].references.items()}
        rest = trees.split(state, path, files.setdefault(file, {}), str(key))
        stored[str(key)] = {"class": type(item).__name__, "file": file, "state": rest}
        if key == FIRST_MODEL and (config_files := configs.files_of(item)):
            stored[str(key)]["configs"] = config_files
        if key in frozen and frozen[key].history != History():
            stored[str(key)]["frozen"] = asdict(frozen[key].history)
    # Models and optimizers move what they load. Other objects may just keep it.
    on_gpu = [key for key, tensor in files.get(REGISTERED_FILE, {}).items() if not tensor.is_cpu]
    if not files.get(REGISTERED_FILE):
        files.pop(REGISTERED_FILE, None)
    contents = {"cursor": asdict(cursor), "objects": stored, "on_gpu": on_gpu, "lines": lines, "call": call}
    rest = trees.dump(contents | ({"extras": dict(extras)} if extras else {}))
    shared = dict.fromkeys(part.file for part in frozen.values() if part.file is not None)
    return Capture(
        files, rest, _weights_show_nan(objects, files), frozen_list(shared) if shared else b"", set_up_seconds
    )


def state_of(key: Key, item: Any) -> Any:
    return weights.own_state(item) if key.kind is Kind.MODEL else item.state_dict()


def _place_of(key: Key) -> tuple[str, str]:
    """The file for an object's tensors, and how their names begin."""
    if key.kind is Kind.MODEL:
        return MODEL_FILE if key == FIRST_MODEL else f"model-{key.name}.safetensors", ""
    if key.kind is Kind.OPTIMIZER:
        return OPTIMIZER_FILE, key.name
    return REGISTERED_FILE, key.prefix


def _weights_show_nan(objects: Mapping[Key, Any], files: Mapping[str, layout.Tensors]) -> bool:
    checked = {id(each) for name, tensors in files.items() if name.startswith("model") for each in tensors.values()}
    return all(
        type(item) in DIRECT_OPTIMIZERS and checked.issuperset(map(id, item.state))
        for key, item in objects.items()
        if key.kind is Kind.OPTIMIZER
    )
