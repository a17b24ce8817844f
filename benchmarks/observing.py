"""Whether the goodput split is right, and what reporting and scraping cost."""

import bisect
import contextlib
import json
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

from comparing import Target, parser_for, print_head, print_row

TRAINEE = Path(__file__).with_name("trainees") / "observed.py"
WINDOW_SECONDS = 0.15


@contextlib.contextmanager
def job(purpose: str, workers: int) -> Iterator[tuple[subprocess.Popen[bytes], Path]]:
    with tempfile.TemporaryDirectory() as folder, Path(folder, "printed").open("w") as printed:
        options = ["--output-dir", folder, "--metrics-port=0", f"--workers-per-node={workers}"]
        command = [Path(sys.executable).with_name("ddpjob"), "run", *options, TRAINEE, purpose]
        with subprocess.Popen(command, stdout=printed, stderr=printed) as process:
            try:
                yield process, Path(folder)
            finally:
                process.terminate()


def rows_of(folder: Path) -> list:
    return [json.loads(line) for line in (folder / "clock-0.jsonl").read_text().split("\n")[:-1]]


def goodput() -> None:
    with job("goodput", workers=2) as (process, folder):
        while not (folder / "status.json").exists():
            time.sleep(0.005)
        launched = time.time()
        assert process.wait() == 0, (folder / "printed").read_text()
        rows, status = rows_of(folder), json.loads((folder / "status.json").read_text())
    saved, rows = rows[-1]["saved"], rows[:-1]
    first, second = ([row for row in rows if row["attempt"] == attempt] for attempt in (1, 2))
    # A long pause between two steps is a snapshot, and a short one the loop's own work.
    pauses = [row["began"] - row["asked"] - row["data"] for row in first[1:] + second[1:]]
    snapshots = sum(pause for pause in pauses if pause > 0.01)
    repeated = sum(row["ended"] - row["began"] for row in second if row["step"] <= first[-1]["step"])
    finished = datetime.fromisoformat(status["completionTime"].replace("Z", "+00:00")).timestamp()
    own = {
        "useful": sum(row["ended"] - row["began"] for row in rows) - repeated + sum(pauses) - snapshots,
        "startup": first[0]["began"] - first[0]["data"] - launched + finished - saved,
        "data": sum(row["data"] for row in rows),
        "snapshot": snapshots + saved - second[-1]["ended"],
        "recovery": second[0]["began"] - second[0]["data"] - first[-1]["ended"],
        "repeated": repeated,
        "wall": finished - launched,
    }
    print_head("Part", "Status, s", "The script's clock, s", "Within 10% or 0.3 s")
    for part, seconds in own.items():
        ours = status["goodput"][f"{part}Seconds"]
        print_row(
            part,
            f"{ours:.2f}",
            f"{seconds:.2f}",
            "met" if abs(ours - seconds) <= max(0.3, seconds / 10) else "**missed**",
        )


def report() -> None:
    with job("report", workers=1) as (process, folder):
        assert process.wait() == 0, (folder / "printed").read_text()
        (times,) = rows_of(folder)
    call, without, with_it = (1e6 * statistics.fmean(times[name]) for name in ("call", "without", "with"))
    print_head("Mean of 20,000", "µs", "Target")
    print_row("`run.report(loss=loss)`", f"{call:.1f}", Target("under", 20).verdict(call))
    print_row("An empty step", f"{without:.1f}", "")
    print_row("An empty step with that report, and its line in `metrics.jsonl`", f"{with_it:.1f}", "")


def scraping(pairs: int) -> None:
    """Short windows with and without a scrape, in pairs and in random order, so that the machine's drift cancels out.

    The time that a window loses to its scrape is given as a share of one second.
    """
    chance, windows = random.Random(0), []
    with job("scraped", workers=2) as (_, folder):
        while not (folder / "clock-0.jsonl").exists() or len(rows_of(folder)) < 300:
            time.sleep(0.5)
        url = re.search(r"http://\S+", (folder / "printed").read_text())[0]
        for _ in range(pairs):
            for scrapes in chance.sample([False, True], 2):
                started = time.time()
                if scrapes:
                    urllib.request.urlopen(url).read()
                time.sleep(max(0, WINDOW_SECONDS - (time.time() - started)))
                windows.append((scrapes, started, time.time()))
        time.sleep(0.2)
        moments = rows_of(folder)

    def step_ms(start: float, end: float) -> float:
        first, last = bisect.bisect(moments, start) - 1, bisect.bisect(moments, end) - 1
        return 1e3 * (moments[last] - moments[first]) / max(1, last - first)

    quiet, scraped = ([step_ms(*span) for kind, *span in windows if kind == wanted] for wanted in (False, True))
    changes = [100 * WINDOW_SECONDS * (one / other - 1) for one, other in zip(scraped, quiet, strict=True)]
    change, error = statistics.fmean(changes), statistics.stdev(changes) / pairs**0.5
    print_head("Step, ms", "Change with a scrape every second, and its standard error", "Target")
    print_row(f"{statistics.fmean(quiet):.2f}", f"{change:+.2f}% ± {error:.2f}", Target("under", 1).verdict(change))


def main() -> None:
    parser = parser_for(__doc__, repeats=1, words=["goodput", "report", "scraping"])
    parser.add_argument("--pairs", type=int, default=200, help="of windows with and without a scrape (%(default)s)")
    options = parser.parse_args()
    for word, measure in {"goodput": goodput, "report": report, "scraping": lambda: scraping(options.pairs)}.items():
        for _ in range(options.repeats if options.only in (None, word) else 0):
            measure()


if __name__ == "__main__":
    main()
