"""What `ddpjob.protect` and the observer add to a step that takes no snapshot, beside plain torchrun."""

import json
import socket
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from comparing import Target, in_turn, parser_for, print_head, print_row, spread

TRAINEE = Path(__file__).with_name("trainees") / "bare_steps.py"
BIN = Path(sys.executable).parent
MOST_MICROSECONDS = {"observer": 10, "protect": 50}


def launch(system: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        if system == "torchrun":
            with socket.create_server(("127.0.0.1", 0)) as probe:
                port = probe.getsockname()[1]
            command = [BIN / "torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
        else:
            command = [BIN / "ddpjob", "run", "--workers-per-node=2", "--metrics-port=0", "--output-dir", folder]
        printed = subprocess.run([*command, TRAINEE, system], capture_output=True, text=True, check=True).stdout
    return json.loads(printed.partition("MEDIANS")[2].splitlines()[0])


def main() -> None:
    options = parser_for(__doc__, repeats=7, words=list(MOST_MICROSECONDS)).parse_args()
    results = in_turn(["torchrun", *([options.only] if options.only else MOST_MICROSECONDS)], options.repeats, launch)
    print_head("Loop over", "System", "Step, µs", "÷ torchrun's", "Added, µs", "Target")
    for loop in results["torchrun"][0]:
        plain = statistics.median(each[loop] for each in results["torchrun"])
        for system, launches in results.items():
            steps = [each[loop] for each in launches]
            added = statistics.median(steps) - plain
            verdict = Target("at most", MOST_MICROSECONDS[system]).verdict(added) if system != "torchrun" else ""
            print_row(loop, system, spread(steps, ".1f"), f"{1 + added / plain:.2f}", f"{added:.1f}", verdict)


if __name__ == "__main__":
    main()
