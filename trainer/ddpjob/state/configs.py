"""Gets the configuration files of a transformers model, such as `config.json`, to store with its weights.

`ddpjob export` writes them out again, because `from_pretrained` needs them.
"""

import json
import weakref
from typing import Any

_known: weakref.WeakKeyDictionary[Any, dict[str, str]] = weakref.WeakKeyDictionary()


def files_of(model: Any) -> dict[str, str]:
    """By name. It is read once, since that takes longer than a small model's snapshot."""
    if model not in _known:
        is_pretrained = any(each.__name__ == "PreTrainedModel" for each in type(model).__mro__)
        configs = {name: vars(model).get(name) for name in ("config", "generation_config") if is_pretrained}
        _known[model] = {f"{name}.json": each.to_json_string() for name, each in configs.items() if each is not None}
        if "config.json" in _known[model]:  # as `save_pretrained` does, for servers that go by it
            named = {
                **json.loads(_known[model]["config.json"]),
                "architectures": [type(model).__name__.removeprefix("FSDP")],
            }
            _known[model]["config.json"] = json.dumps(named, indent=2) + "\n"
    return _known[model]
