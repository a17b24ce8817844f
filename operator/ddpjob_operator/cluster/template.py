"""Merges a user's pod template into ours, much as kubectl merges a patch."""

from typing import Any

# Lists that are merged item by item, and the key that identifies an item. Other lists are appended to.
_KEYS = {
    "containers": "name",
    "initContainers": "name",
    "volumes": "name",
    "env": "name",
    "ports": "containerPort",
    "volumeMounts": "mountPath",
}
# A volume with two sources is invalid, and so is a variable: only containers are merged field by field.
_MERGED_DEEPLY = ("containers", "initContainers")
_REPLACED = ("command", "args")


class BadTemplate(Exception):
    pass


def merge(base: Any, patch: Any, path: str = "podTemplate") -> Any:
    if patch is None:
        return base
    if isinstance(base, dict | list) and type(patch) is not type(base):
        raise BadTemplate(f"{path} must be {'an object' if isinstance(base, dict) else 'a list'}")
    if isinstance(base, dict):
        return base | {key: merge(base.get(key), value, f"{path}.{key}") for key, value in patch.items()}
    field = path.rpartition(".")[2]
    if not isinstance(base, list) or field in _REPLACED:
        return patch
    if field not in _KEYS:
        return base + [item for item in patch if item not in base]
    key, merged = _KEYS[field], list(base)
    for position, item in enumerate(patch):
        if not isinstance(item, dict) or key not in item:
            raise BadTemplate(f"{path}[{position}] must be an object with a {key}")
        index = next((index for index, known in enumerate(merged) if known[key] == item[key]), None)
        if index is None:
            merged.append(item)
        else:
            merged[index] = merge(merged[index], item, f"{path}[{position}]") if field in _MERGED_DEEPLY else item
    return merged
