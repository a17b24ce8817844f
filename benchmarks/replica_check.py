"""What the check that replicas are equal costs: rank 0's time for digests and verdicts, as a share of its steps.

The job has two workers and takes its usual snapshots, each of which is checked. So is the loop's end.
"""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from comparing import Target, in_turn, parser_for, print_head, print_row, spread

TRAINEE = Path(__file__).with_name("trainees") / "compared.py"
BIN = Path(sys.executable).parent
WORKLOADS = {
    "regression": {"workload": "regression", "steps": 20_000},
    "transformer": {"workload": "transformer", "steps": 100},
    "wide": {"workload": "wide", "mib": 128, "steps": 200},
}


def launch(workload: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        command = [BIN / "ddpjob", "run", "--workers-per-node=2", "--metrics-port=0", "--output-dir", folder]
        config = json.dumps(WORKLOADS[workload])
        printed = subprocess.run([*command, TRAINEE, config], capture_output=True, text=True, check=True).stdout
    return json.loads(printed.partition("FIGURES")[2].splitlines()[0])


def main() -> None:
    options = parser_for(__doc__, repeats=3, words=list(WORKLOADS)).parse_args()
    results = in_turn([options.only] if options.only else list(WORKLOADS), options.repeats, launch)
    print_head("Workload", "Step, ms", "One check, ms", "Steps per check", "Share of a step, %", "Target")
    for workload, launches in results.items():
        steps = WORKLOADS[workload]["steps"]
        shares = [100 * each["checking"] / each["seconds"] for each in launches]
        print_row(
            workload,
            spread([1e3 * each["seconds"] / steps for each in launches], ".2f"),
            spread([1e3 * each["checking"] / each["checks"] for each in launches], ".2f"),
            spread([steps / each["checks"] for each in launches], ".0f"),
            spread(shares, ".2f"),
            Target("under", 1).verdict(statistics.median(shares)),
        )


if __name__ == "__main__":
    main()
