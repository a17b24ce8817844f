"""Describes a `train()` or `fit()` by its settings: its arguments, its model, its data and its folder.

A stored state goes only to a call with the same settings. That keeps one training from loading the state of another,
such as that of the previous fold in a k-fold.
"""

import json
import os
import re
from collections.abc import Mapping
from typing import Any

import torch

from ddpjob.frontends.rewind import feeds
from ddpjob.state import dtensors, weights

Settings = dict[str, str]

_SHOWN = 4
_SAMPLED = 16
# Scripts derive these from the number of workers.
_BY_SIZE = ("batch_size", "accumul", "number of", "starting shards", "distributed_config", "parallelism_config")
_TIME = re.compile(r"\d[\d_:T .-]{4,}\d")


def as_texts(settings: Mapping[str, Any]) -> Settings:
    return {key: json.dumps(value, default=lambda each: type(each).__name__) for key, value in settings.items()}


def differences(was: Settings, now: Settings, has_other_size: bool) -> str:
    """Empty if there are none. A setting that only one has is of another release."""
    changed = [key for key in now if was.get(key, now[key]) != now[key]]
    changed = [key for key in changed if not (has_other_size and any(word in key for word in _BY_SIZE))]
    return "; ".join(f"{key} was {was[key]:.60} and is {now[key]:.60}" for key in changed[:_SHOWN])


def of_model(model: torch.nn.Module) -> dict[str, object]:
    ready = [each for each in model.parameters() if not torch.nn.parameter.is_lazy(each) and not each.is_meta]
    described: dict[str, object] = {
        "the model's class": type(weights.unwrap(model)).__name__.removeprefix("FSDP"),
        "the model's size": sum(each.numel() for each in ready),
    }
    sample = ready[:: len(ready) // (_SAMPLED - 1) + 1] + ready[-1:]
    if any(map(dtensors.is_dtensor, ready)):  # rank 0's shards, which depend on the number of workers
        return described | {"a checksum of the starting shards": feeds.fingerprint(list(map(dtensors.local, sample)))}
    return described | {"a checksum of the starting weights": feeds.fingerprint(sample)}


def of_folder(path: str | os.PathLike[str]) -> dict[str, object]:
    """The folds of a k-fold may differ in nothing else. A time in its name differs in every attempt."""
    name = os.fspath(path).removeprefix(os.environ.get("DDPJOB_OUTPUT_DIR", "")).removeprefix(os.getcwd())  # noqa: PTH109
    return {"the trainer's folder": _TIME.sub("<time>", name)}


def of_examples(data: Any) -> dict[str, object]:
    """Only where reading them runs none of the script's code."""
    if isinstance(data, torch.utils.data.Subset):
        data = list(data.indices)
    elif type(data).__module__ == "datasets.arrow_dataset":
        data = data.with_format(None)
    elif type(data) not in (list, torch.utils.data.TensorDataset):
        return {}
    places = range(0, len(data), len(data) // _SAMPLED + 1)
    return {"a checksum of the examples": feeds.fingerprint([data[place] for place in places])}
