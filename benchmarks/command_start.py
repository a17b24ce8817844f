"""How soon the command answers, beside an import of torch."""

import subprocess
import sys
import time
from pathlib import Path

from comparing import Target, in_turn, parser_for, print_head, print_row, ratio, spread

DDPJOB = str(Path(sys.executable).with_name("ddpjob"))
PEER = 'python -c "import torch"'
COMMANDS = {
    "ddpjob --help": [DDPJOB, "--help"],
    "ddpjob validate": [DDPJOB, "validate", str(Path(__file__).parents[1] / "examples/classifier.yaml")],
    PEER: [sys.executable, "-c", "import torch"],
}


def seconds_of(name: str) -> float:
    started = time.perf_counter()
    subprocess.run(COMMANDS[name], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - started


def main() -> None:
    options = parser_for(__doc__, repeats=7, words=[]).parse_args()
    in_turn(list(COMMANDS), 1, seconds_of)  # fills the caches
    seconds = in_turn(list(COMMANDS), options.repeats, seconds_of)
    print_head("Command", "Seconds", "Of torch's import", "Target")
    for name, values in seconds.items():
        share = ratio(values, seconds[PEER])
        print_row(
            f"`{name}`", spread(values, ".3f"), f"{share:.2f}", Target("under", 0.25).verdict(share) * (name != PEER)
        )


if __name__ == "__main__":
    main()
