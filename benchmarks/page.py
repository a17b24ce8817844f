"""How soon `ddpjob ui FOLDER` shows large things in Chromium, and what an open page costs a job's step.

A view is timed from the browser's navigation until it is drawn, with a new server each time, so nothing of ours is cached.
"""

import bisect
import contextlib
import json
import os
import random
import re
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from playwright.sync_api import Browser, Page

from comparing import Target, parser_for, print_head, print_row, spread
from ddpjob.agent.kept_output import PART_BYTES, PARTS
from launching import BIN, launch
from support.page import chromium, drawn, opened, serving

JOBS, STEPS, LOG_BYTES = 1000, 10**6, 10**8
NEEDLE = "the one line that is searched for"
ROUNDS, ROUND_SECONDS = 40, 2


def finished_run(folder: Path) -> Path:
    """Its files are the pattern for the large ones."""
    command = [BIN / "ddpjob", "run", "--output-dir", folder, "-m", "ddpjob.examples.linear_regression", "--epochs=1"]
    subprocess.run(command, check=True, capture_output=True)
    return folder


def write_log(run: Path) -> None:
    """As many ranks as it takes, each with the most that is kept of one."""
    folder, written, chance = next(run.glob("logs/*/attempt-1")), 0, random.Random(0)
    for rank in range(-(-LOG_BYTES // (PARTS * PART_BYTES))):
        for part in range(PARTS):
            texts = [f"rank {rank}: loss {chance.random():.6f}".ljust(71, ".") for _ in range(PART_BYTES // 100)]
            texts[0] = NEEDLE if rank == part == 0 else texts[0]
            lines = (f"2030-01-01T00:00:{part:02}.{line:06}Z {text}\n" for line, text in enumerate(texts))
            written += (folder / f"rank-{rank}.{part}.log").write_text("".join(lines))
    assert written >= LOG_BYTES


def seconds_to_show(
    browser: Browser, arguments: list, path: str, shown: Callable[[Page], object], **options
) -> tuple[float, float]:
    """From the navigation, and from the command's start."""
    launched = time.monotonic()
    with serving(*arguments, **options) as url, opened(browser, url.replace("/?", "/static/icon.svg?")) as page:
        started = time.monotonic()
        page.goto(url.replace("/?", f"{path}&" if "?" in path else f"{path}?"))
        shown(page)
        page.evaluate("new Promise(resolve => requestAnimationFrame(() => setTimeout(resolve)))")
        return time.monotonic() - started, time.monotonic() - launched


def shows_all_jobs(page: Page) -> None:
    page.wait_for_function(f"() => document.querySelectorAll('td.job').length === {JOBS}")


def print_time(title: str, seconds: list[float]) -> None:
    print_row(title, spread(seconds, ".2f"), Target("at most", 2).verdict(statistics.median(seconds)))


def write_events(folder: Path, losses: list[float]) -> None:
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    folder.mkdir()
    with contextlib.closing(RecordWriter((folder / "events.out.tfevents.1.benchmark").open("wb"))) as writer:
        for step, loss in enumerate(losses):
            event = Event(wall_time=1, step=step)
            event.summary.value.add(tag="loss", simple_value=loss)
            writer.write(event.SerializeToString())


def seconds_of_tensorboard(folder: Path) -> float:
    """From its start until its server, with the fast loader, gives the last step. No browser has to draw that."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [BIN / "tensorboard", f"--logdir={folder}", "--host=127.0.0.1", f"--port={port}", "--load_fast=true"]
    started, url = time.monotonic(), f"http://127.0.0.1:{port}/data/plugin/scalars/scalars?run=.&tag=loss"
    with subprocess.Popen(command, stderr=subprocess.DEVNULL, env={"NO_GCE_CHECK": "true"}) as process:
        try:
            while process.poll() is None and time.monotonic() < started + 120:
                with contextlib.suppress(OSError), urllib.request.urlopen(url) as answer:
                    if json.load(answer)[-1][1] == STEPS - 1:
                        return time.monotonic() - started
                time.sleep(0.05)
            sys.exit("TensorBoard has not shown the curve")
        finally:
            process.terminate()


def large_things(browser: Browser, repeats: int) -> None:
    with tempfile.TemporaryDirectory() as name:
        runs = Path(name, "runs")
        run = finished_run(runs / "large")
        for index in range(JOBS - 1):
            shutil.copytree(
                run, runs / f"run-{index}", ignore=lambda _, names: [each for each in names if ".json" not in each]
            )
        chance = random.Random(0)
        losses = [chance.random() / (1 + step) ** 0.3 for step in range(STEPS)]
        rows = (f'{{"step": {step}, "loss": {loss}}}\n' for step, loss in enumerate(losses))
        (run / "metrics.jsonl").write_text("".join(rows))
        write_events(events := Path(name, "events"), losses)
        write_log(run)
        os.sync()
        views = {
            f"A list of {JOBS:,} runs": ("/", shows_all_jobs),
            f"A curve of {STEPS:,} steps": (
                "/jobs/large",
                lambda page: page.wait_for_function("() => document.querySelector('figure')?.plot"),
            ),
            "The end of a log of 100 MB": (
                "/jobs/large/logs",
                lambda page: page.wait_for_function("() => document.querySelectorAll('.log div').length === 1000"),
            ),
            "A search through all of it": (
                "/jobs/large/logs?search=searched",
                lambda page: page.get_by_text(NEEDLE).wait_for(),
            ),
        }
        print_head("View", "Seconds", "Target")
        times = {}
        for title, view in views.items():
            times[title] = [seconds_to_show(browser, [runs], *view) for _ in range(repeats)]
            print_time(title, [each[0] for each in times[title]])
        ours = [each[1] for each in next(each for title, each in times.items() if re.match("A curve", title))]
        theirs = [seconds_of_tensorboard(events) for _ in range(repeats)]
        print_head("That curve, from the command's start", "Seconds", "ddpjob ÷ this")
        print_row("ddpjob ui", spread(ours, ".2f"), "")
        print_row("TensorBoard", spread(theirs, ".2f"), f"{statistics.median(ours) / statistics.median(theirs):.2f}")


class Period(NamedTuple):
    start: float
    end: float
    on_a_core: float


def seconds_on_a_core(pid: int) -> float:
    """Of the process's main thread."""
    return int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) / 1e9


def set_hidden(page: Page, is_hidden: bool) -> None:
    """A hidden page asks for nothing. Unlike closing it, this has no start whose cost would spill into a round."""
    page.evaluate("value => Object.defineProperty(document, 'hidden', {value, configurable: true})", is_hidden)


def step_cost(browser: Browser) -> None:
    """One worker, so that the browser has a core, as on a user's machine. The page is shown and hidden in turn."""
    with launch("ddpjob", "wide", workers=1, mib=12) as run, serving(run.folder) as url, opened(browser, url) as page:
        run.first_step()
        page.get_by_role("link", name=run.folder.name).click()
        drawn(page, "loss")

        pid = run.steps()[0].pid

        def period(is_hidden: bool) -> Period:
            set_hidden(page, is_hidden)
            started, before = time.time(), seconds_on_a_core(pid)
            page.wait_for_timeout(1000 * ROUND_SECONDS)
            return Period(started, time.time(), seconds_on_a_core(pid) - before)

        rounds = [{each: period(each) for each in (index % 2 == 0, index % 2 == 1)} for index in range(ROUNDS)]
        ends = [step.ended for step in run.steps()]

    def mean_step(period: Period) -> float:
        first, last = bisect.bisect(ends, period.start), bisect.bisect(ends, period.end) - 1
        return (ends[last] - ends[first]) / (last - first)

    def stretch(period: Period) -> float:
        """How much longer the work took than it ran. Unlike a step's time, this leaves the machine's swings out."""
        return (period.end - period.start) / period.on_a_core

    hidden = statistics.mean(mean_step(each[True]) for each in rounds)
    print_head(f"Steps of {hidden * 1e3:.1f} ms", "Shown ÷ hidden, with its standard error", "Target, with two errors")
    for title, measure in (("Time for a step", mean_step), ("Time ÷ the worker's time on a core", stretch)):
        ratios = [measure(each[False]) / measure(each[True]) for each in rounds]
        mean, error = statistics.geometric_mean(ratios), statistics.stdev(ratios) / ROUNDS**0.5
        print_row(title, f"{mean:.4f} ± {error:.4f}", Target("under", 1.01).verdict(mean + 2 * error))


if __name__ == "__main__":
    options = parser_for(__doc__, repeats=3, words=("views", "step")).parse_args()
    for part, measure in (("views", lambda browser: large_things(browser, options.repeats)), ("step", step_cost)):
        if options.only in (None, part):
            with chromium() as browser:
                measure(browser)
