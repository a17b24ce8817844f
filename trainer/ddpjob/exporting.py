"""The program behind `ddpjob export`, which writes a checkpoint's first model as one safetensors file.

It holds only one tensor in memory at a time, so the model may be larger than the machine's memory.
"""

import sys
from pathlib import Path

import torch

from ddpjob.errors import Error
from ddpjob.session.loading import on_this_machine
from ddpjob.state import weight_files
from ddpjob.state.leaves import each_leaf
from ddpjob.storage.manifest import MANIFEST, MODEL_FILE


def export(source: str, target: Path) -> list[Path]:
    """`target` is a folder, or a file whose name ends in .safetensors. Returns what it has written."""
    file = target if target.suffix == ".safetensors" else target / MODEL_FILE
    if (file.parent / MANIFEST).exists():
        raise Error(f"{file.parent} is a checkpoint, which an export would damage. Name another folder.")
    with on_this_machine(source, patience=0) as path:
        outline, configs = weight_files.open_weights(path)
        if odd := [key for key, each in outline.items() if not hasattr(each, "dtype")]:
            raise Error(f"safetensors cannot hold {', '.join(odd)}. Read the checkpoint with ddpjob.load_weights.")
        shapes = {key: torch.empty(each.shape, dtype=each.dtype, device="meta") for key, each in outline.items()}
        if file != target and not configs:
            print("ddpjob: this is no plain transformers model, so the export has no config.json", file=sys.stderr)
        configs = {} if file == target else configs
        weight_files.write(file, shapes, lambda key: each_leaf(outline[key]), configs)
    return [file, *(file.with_name(name) for name in configs)]


def main() -> None:
    try:
        print(*export(sys.argv[1], Path(sys.argv[2])), sep="\n")
    except Error as error:
        sys.exit(f"ddpjob: error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
