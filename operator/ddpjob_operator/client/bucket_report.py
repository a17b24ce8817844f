"""`ddpjob report` for an output folder in a bucket. It works on a local copy of status.json and metrics.jsonl."""

import contextlib
import tempfile
from pathlib import Path

from ddpjob_operator.client.outputs import output_at
from ddpjob_operator.client.target import Target
from ddpjob_operator.errors import Error
from ddpjob_operator.report.folder import METRICS, PAGE, STATUS, write_report


def write_report_of(uri: str, page: Path | None) -> tuple[Path, list[str]]:
    with output_at(uri) as output, tempfile.TemporaryDirectory(prefix="ddpjob-") as scratch:
        copy = Path(scratch, output.place.rpartition("/")[2])  # the page takes its title from the folder
        for name in (STATUS, METRICS):
            with contextlib.suppress(FileNotFoundError):
                Target(copy).write(name, output.chunks(name))
        if not any(copy.iterdir()):
            output.files()  # only a listing tells a missing bucket from a missing object
        try:
            return write_report(copy, page or Path(PAGE))
        except Error as error:
            raise Error(str(error).replace(str(copy), output.place)) from None
