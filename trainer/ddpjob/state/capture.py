"""The state of a run at one moment: references to its live tensors, and the small rest as bytes."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import torch

from ddpjob.state import layout, trees, weights
from ddpjob.storage.manifest import MODEL_FILE, STATE_FILE
from ddpjob.storage.store import Contents

OPTIMIZER_FILE = "optimizer.safetensors"
REGISTERED_FILE = "registered.safetensors"

_SUMMABLE = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
# Each step of these takes all of the state into the weights.
_DIRECT_OPTIMIZERS = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW)


@dataclass
class Cursor:
    """Where a run is. All that is random follows from this and the seed."""

    seed: int
    # The job's workers at its first start, which fix the default global batch.
    full_size: int
    step: int = 0
    # Which of the script's `run.epochs` and `run.steps` loops, and the step at which it began.
    loop: int = 0
    loop_start: int = 0
    epoch: int = 0
    # Samples of this epoch that finished steps have used.
    position: int = 0

    def reach_loop(self, index: int) -> None:
        if index > self.loop:
            self.loop, self.loop_start, self.epoch, self.position = index, self.step, 0, 0

    def next_epoch(self) -> None:
        self.epoch, self.position = self.epoch + 1, 0


@dataclass(frozen=True)
class Capture:
    tensors: dict[str, dict[str, torch.Tensor]]
    rest: bytes
    # A NaN in an optimizer's state is in the weights too, so a look at a third of the state finds it.
    weights_show_nan: bool

    def contents(self) -> Contents:
        return {**{name: layout.chunks(tensors) for name, tensors in self.tensors.items()}, STATE_FILE: [self.rest]}

    def first_non_finite(self, thorough: bool) -> str | None:
        """Only trained weights must be finite. A mask or a running maximum may be infinite, but never NaN."""
        skipped = [REGISTERED_FILE, *([OPTIMIZER_FILE] if self.weights_show_nan and not thorough else [])]
        for name, tensors in self.tensors.items():
            for key, tensor in tensors.items() if name not in skipped else ():
                # One sum is the cheapest test there is. It can overflow, so a second look decides.
                if tensor.dtype in _SUMMABLE and not math.isfinite(tensor.sum()):
                    bounds = [float(bound) for bound in tensor.aminmax()]
                    if any(math.isnan(bound) or (tensor.requires_grad and math.isinf(bound)) for bound in bounds):
                        return key if name != OPTIMIZER_FILE else f"optimizer {key}"
        return None


def capture(cursor: Cursor, objects: Mapping[str, Any], lines: str = "") -> Capture:
    """`objects` are by key: "model 0", "optimizer 1", "scheduler 0", "loader 0", "scaler 0", "registered NAME".

    `lines` are those of metrics.jsonl that may not be on the volume yet.
    """
    files: dict[str, dict[str, torch.Tensor]] = {MODEL_FILE: {}, OPTIMIZER_FILE: {}}
    stored = {}
    for key, item in objects.items():
        kind, _, name = key.partition(" ")
        if kind == "model":
            file, path = MODEL_FILE if name == "0" else f"model-{name}.safetensors", ""
        else:
            file, path = (OPTIMIZER_FILE, name) if kind == "optimizer" else (REGISTERED_FILE, key.replace(" ", "."))
        state = weights.own_state(item) if kind == "model" else item.state_dict()
        rest = trees.split(state, path, files.setdefault(file, {}), key)
        stored[key] = {"class": type(item).__name__, "file": file, "state": rest}
    # Models and optimizers move what they load. Other objects may just keep it.
    on_gpu = [key for key, tensor in files.get(REGISTERED_FILE, {}).items() if not tensor.is_cpu]
    if not files.get(REGISTERED_FILE):
        files.pop(REGISTERED_FILE, None)
    rest = trees.dump({"cursor": asdict(cursor), "objects": stored, "on_gpu": on_gpu, "lines": lines})
    return Capture(files, rest, _weights_show_nan(objects, files))


def _weights_show_nan(objects: Mapping[str, Any], files: Mapping[str, layout.Tensors]) -> bool:
    checked = {id(each) for name, tensors in files.items() if name.startswith("model") for each in tensors.values()}
    return all(
        type(item) in _DIRECT_OPTIMIZERS and checked.issuperset(map(id, item.state))
        for key, item in objects.items()
        if key.startswith("optimizer ")
    )
