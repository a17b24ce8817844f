"""Reads and sets the state of the random generators of torch, NumPy and `random`.

It turns each state into text, which a checkpoint can hold and which can be sent to another process.
"""

import importlib
import json
import random
import sys
from collections.abc import Mapping
from typing import Any

import torch

from ddpjob.state import layout


def is_generator(item: object) -> bool:
    kinds: list[type] = [torch.Generator, random.Random]
    if (numpy := sys.modules.get("numpy.random")) is not None:
        kinds += [numpy.Generator, numpy.RandomState, numpy.BitGenerator]
    return issubclass(type(item), tuple(kinds)) and not issubclass(type(item), random.SystemRandom)


def state_of(generator: Any) -> str:
    return as_text(raw_state(generator))


def raw_state(generator: Any) -> Any:
    """In the generator's own form, which is quick enough to be read in every step."""
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, random.Random):
        return generator.getstate()
    if hasattr(generator, "get_state"):
        return generator.get_state(legacy=False)
    return getattr(generator, "bit_generator", generator).state


def as_text(raw: Any) -> str:
    if isinstance(raw, torch.Tensor):
        return layout.as_bytes(raw).hex()
    return json.dumps(raw, default=lambda array: array.tolist())


def are_equal(first: Any, second: Any) -> bool:
    """Of two raw states of one generator."""
    if isinstance(first, torch.Tensor):
        return torch.equal(first, second)
    if isinstance(first, dict):
        return all(are_equal(part, second[name]) for name, part in first.items())
    return bool(first.tobytes() == second.tobytes() if hasattr(first, "tobytes") else first == second)


def set_state(generator: Any, text: str) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(layout.as_tensor(bytes.fromhex(text)))
    elif isinstance(generator, random.Random):
        version, words, next_gauss = json.loads(text)
        generator.setstate((version, tuple(words), next_gauss))
    elif hasattr(generator, "set_state"):
        generator.set_state(json.loads(text))
    else:
        getattr(generator, "bit_generator", generator).state = json.loads(text)


def default_generators() -> dict[str, Any]:
    """Those that a script draws from without naming one."""
    found: dict[str, Any] = {"torch": torch.default_generator, "random": vars(random)["_inst"]}
    if (numpy := sys.modules.get("numpy.random")) is not None:
        found["numpy"] = numpy.mtrand._rand
    if torch.cuda.is_initialized():
        # A script may train on another GPU than the current one. Reading a generator does not touch its device.
        current = torch.cuda.current_device()
        for index, generator in enumerate(torch.cuda.default_generators):
            found["cuda" if index == current else f"cuda:{index}"] = generator
    return found


def layer_with_hidden_state(model: torch.nn.Module) -> str | None:
    """cuDNN draws a recurrent layer's dropout from a generator of its own, which torch can seed and cannot read."""
    for name, layer in model.named_modules() if torch.backends.cudnn.enabled else ():
        if isinstance(layer, torch.nn.RNNBase) and layer.dropout and any(each.is_cuda for each in layer.parameters()):
            return f"the {type(layer).__name__} {name}".strip()
    return None


def read(generators: Mapping[str, Any] | None = None) -> dict[str, str]:
    """Of the default generators, unless others are given."""
    return {name: state_of(each) for name, each in (default_generators() if generators is None else generators).items()}


def write(states: Mapping[str, str], generators: Mapping[str, Any] | None = None) -> None:
    if generators is None:
        if "numpy" in states:
            importlib.import_module("numpy.random")  # NumPy imports it only on first use
        generators = default_generators()
    for name in states.keys() & generators.keys():
        set_state(generators[name], states[name])
