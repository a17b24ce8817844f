"""A commit to a bucket and a restore from it, beside bare obstore, on an S3 server on this machine. Needs `weed`.

A commit runs from a slot until its manifest is in the bucket, and a restore until every byte is checked and local.
obstore sends the same bytes from memory, and reads them into memory, in the way that is fastest for it here.
"""

import os
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from obstore.store import from_url

from comparing import in_turn, parser_for, print_head, print_row, ratio, spread
from ddpjob.snapshots.slots import HEADER_BYTES, Label, Slot, State
from ddpjob.storage.buckets.checkpoints import Checkpoints
from ddpjob.storage.buckets.client import Bucket
from ddpjob.storage.stamps import Stamp
from ddpjob.storage.store import Store

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.s3 import S3

MIB = 2**20
# MiB in a part, and parts at once.
SETTINGS = [(5, 12), (16, 6), (64, 4)]


def private_mib() -> float:
    return int(Path("/proc/self/status").read_text().partition("RssAnon:")[2].split()[0]) / 1024


def measured(work: Callable[[], object]) -> tuple[float, float]:
    """Seconds, and the most MiB of memory that it added."""
    readings, done = [private_mib()], threading.Event()

    def watch() -> None:
        while not done.wait(0.02):
            readings.append(private_mib())

    threading.Thread(target=watch).start()
    started = time.perf_counter()
    work()
    seconds = time.perf_counter() - started
    done.set()
    return seconds, max(readings) - readings[0]


def compare(server: S3, folder: Path, mib: int, repeats: int) -> None:
    data, slot, third = os.urandom(mib * MIB), Slot.create(), mib * MIB // 3
    slot.write(data, HEADER_BYTES)
    spans = {"model.safetensors": (0, third), "optimizer.safetensors": (third, len(data) - third), "state.pt": (0, 9)}
    files = {name: (HEADER_BYTES + offset, size) for name, (offset, size) in spans.items()}
    slot.publish(Label(Stamp(0, 1, 0.0), files), State.WHOLE, commit_step=False)
    bare = from_url("s3://bucket", client_options={"allow_http": True})

    def trial(system: str) -> tuple[tuple[float, float], tuple[float, float]]:
        with tempfile.TemporaryDirectory(dir=folder) as name:
            bucket, node = Bucket(server.new_uri()), Path(name)
            remote, key = Checkpoints(bucket), f"{bucket.prefix}bare"
            if system == "ddpjob":
                store = Store(node / "old", syncs=False)
                commit = measured(lambda: remote.send(store.commit(Stamp(1, 1, 0.0), slot.contents())[1]))
                restore = measured(lambda: remote.fetch_newest(node / "new", sys.exit, marks=False))
            else:
                part, streams = int(system.split()[0]) * MIB, int(system.split()[1])

                def read(start: int) -> object:
                    return bare.get_range(key, start=start, length=min(part, len(data) - start))

                commit = measured(lambda: bare.put(key, data, chunk_size=part, max_concurrency=streams))
                with ThreadPoolExecutor(streams) as pool:
                    restore = measured(lambda: list(pool.map(read, range(0, len(data), part))))
            bucket.delete(bucket.list())
            return commit, restore

    bare.put("warm-up", data[: 64 * MIB])  # the server's first write makes its volumes
    results = in_turn(["ddpjob", *(f"{part} {streams}" for part, streams in SETTINGS)], repeats, trial)
    print_head(f"{mib} MiB", "ddpjob, MiB/s", "obstore at its best, MiB/s", "Ratio", "Memory beyond the slots, MiB")
    for index, title in enumerate(("Commit", "Restore")):
        rates = {system: [mib / each[index][0] for each in trials] for system, trials in results.items()}
        ours = rates.pop("ddpjob")
        best, memory = max(rates.values(), key=statistics.median), max(each[index][1] for each in results["ddpjob"])
        print_row(title, spread(ours, ".0f"), spread(best, ".0f"), f"{ratio(ours, best):.2f}", f"{memory:.0f}")


def main() -> None:
    parser = parser_for(__doc__, repeats=3, words=[])
    parser.add_argument("--mib", type=int, default=1024, help="of state (%(default)s)")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        server = S3(Path(folder))
        os.environ.update(server.environment)
        try:
            server.start()
            compare(server, Path(folder), options.mib, options.repeats)
        finally:
            server.close()


if __name__ == "__main__":
    main()
