"""The script of a `fit` job. It travels beside the pickled function, so it imports nothing of the client."""

import atexit
import base64
import importlib
import itertools
import os
import pickle
import sys
import zlib
from pathlib import Path

HISTORY_MARK = "ddpjob-history"
PRINT_HISTORY = "--print-history"

# A pod's log holds only so much. A longer history is thinned evenly.
_MAX_HISTORY_BYTES = 4 * 2**20
_PART_CHARACTERS = 3000


def main() -> None:
    made_with, _, call = Path(__file__).with_name("call.pickle").read_bytes().partition(b"\n")
    if made_with.decode() != (own := "{}.{}".format(*sys.version_info)):
        raise importlib.import_module("ddpjob").Error(
            f"fit was called in Python {made_with.decode()}, and the job's image has Python {own}. A function needs "
            "the same version on both sides: give another image, or submit a script."
        )
    if PRINT_HISTORY in sys.argv and os.environ["RANK"] == "0":
        # Before the library registers its own handler, so that this runs after it, when the file is complete.
        atexit.register(_print_history, os.getpid(), Path(os.environ["DDPJOB_OUTPUT_DIR"], "metrics.jsonl"))
    del sys.argv[1:]
    sys.path.insert(1, str(Path.cwd()))
    train, arguments = pickle.loads(call)
    for name, value in getattr(train, "__globals__", {}).items():
        if getattr(value, "__module__", None) == "__main__":  # where pickle and torch.save will look for a class
            setattr(sys.modules["__main__"], name, value)
    train(*arguments)


def _print_history(pid: int, path: Path) -> None:
    """A client cannot read the volume, but it can read the log."""
    if os.getpid() != pid or hasattr(sys, "last_value") or not path.exists():
        return
    stride, kept = path.stat().st_size // _MAX_HISTORY_BYTES + 1, []
    with path.open("rb") as file:
        while lines := list(itertools.islice(file, stride)):
            kept.append(lines[-1])
    text = base64.b64encode(zlib.compress(b"".join(kept))).decode()
    for index, start in enumerate(range(0, len(text), _PART_CHARACTERS)):
        sys.stdout.write(f"\r{HISTORY_MARK} {index} {text[start : start + _PART_CHARACTERS]}\n")


if __name__ == "__main__":
    main()
