"""Reads and writes a checkpoint's `manifest.json`, which lists each of its files with a size and a checksum.

`verify` checks a folder against that list, so that a run never resumes from a damaged checkpoint.
"""

import hashlib
import json
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path

from ddpjob.errors import Error
from ddpjob.storage import pulse
from ddpjob.storage.rereading import reread

FORMAT = 4
# A checkpoint has the lowest format that can hold it, so that earlier releases still read it.
_SELF_CONTAINED_FORMAT, _FROZEN_FORMAT, _SHARDED_FORMAT = 2, 3, 4
MANIFEST = "manifest.json"
MODEL_FILE = "model.safetensors"
STATE_FILE = "state.pt"
# It lists the files of frozen weights that a checkpoint needs. No checkpoint's name can begin as their folder's does.
FROZEN_LIST = "frozen.json"
FROZEN_FOLDER = "_frozen"
CHUNK_BYTES = 2**20


def rank_file(rank: int) -> str:
    """It holds the state that is one rank's own. Format 1 has no such files."""
    return f"rank-{rank}.safetensors"


def shard_file(rank: int) -> str:
    """It holds the pieces of a sharded state that this rank has written."""
    return f"shard-{rank}.safetensors"


def state_file(rank: int) -> str:
    """Of a sharded state, where each rank has its own. It says where each of the rank's pieces is stored."""
    return f"state-{rank}.pt" if rank else STATE_FILE


class Damaged(Exception):
    """A file is missing, or its bytes were read and are wrong. An earlier checkpoint may still be whole."""


@dataclass(frozen=True)
class FileRecord:
    size: int
    sha256: str

    @property
    def frozen_name(self) -> str:
        """A file of frozen weights is named by its contents."""
        return f"{self.sha256}.safetensors"


@dataclass(frozen=True)
class Manifest:
    step: int
    attempt: int
    # When the state was copied, in seconds since 1970.
    time: float
    files: dict[str, FileRecord]

    @property
    def is_sharded(self) -> bool:
        return shard_file(0) in self.files

    def as_json(self) -> str:
        number = _FROZEN_FORMAT if FROZEN_LIST in self.files else _SELF_CONTAINED_FORMAT
        number = _SHARDED_FORMAT if self.is_sharded else number
        return json.dumps({"format": number, **asdict(self)}, indent=2) + "\n"


def read_manifest(folder: Path) -> Manifest:
    try:
        return parse_manifest(_read(folder / MANIFEST), folder)
    except OSError as error:
        raise Damaged(f"{MANIFEST} cannot be read: {error.strerror}") from None


def parse_manifest(data: bytes, folder: Path | str) -> Manifest:
    try:
        raw = json.loads(data)
        if raw["format"] > FORMAT:
            raise Error(
                f"the checkpoint {folder} has format {raw['format']}, and this ddpjob reads formats up to {FORMAT}. "
                "Upgrade ddpjob, or choose another output folder. The checkpoint was left as it is."
            )
        files = {name: FileRecord(int(file["size"]), str(file["sha256"])) for name, file in raw["files"].items()}
        if (
            raw["format"] not in range(1, FORMAT + 1)
            or STATE_FILE not in files
            or any(Path(name).name != name or name in ("", "..") for name in files)
        ):
            raise ValueError
        return Manifest(int(raw["step"]), int(raw["attempt"]), float(raw["time"]), files)
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError):
        raise Damaged(f"{MANIFEST} is not a checkpoint's manifest") from None


def frozen_list(files: Iterable[FileRecord]) -> bytes:
    return json.dumps([asdict(file) for file in files], indent=2).encode() + b"\n"


def read_frozen_list(data: bytes) -> list[FileRecord]:
    try:
        files = [FileRecord(int(each["size"]), each["sha256"]) for each in json.loads(data)]
        if not all(re.fullmatch("[0-9a-f]{64}", file.sha256) for file in files):
            raise ValueError
    except (ValueError, KeyError, TypeError, OverflowError):
        raise Damaged(f"{FROZEN_LIST} is not a list of files") from None
    return files


def frozen_files(folder: Path) -> dict[Path, FileRecord]:
    """Where the frozen weights of a checkpoint should be. Raises Damaged."""
    try:
        files = read_frozen_list(_read(folder / FROZEN_LIST))
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise Damaged(f"{FROZEN_LIST} cannot be read: {error.strerror}") from None
    checkpoints = folder.resolve().parent
    if checkpoints.parent.name == "named" and not (checkpoints / FROZEN_FOLDER).is_dir():
        checkpoints = checkpoints.parent.parent
    return {checkpoints / FROZEN_FOLDER / file.frozen_name: file for file in files}


def verify(folder: Path) -> Manifest:
    """Reads every byte, also of its frozen weights. Raises Damaged or Unreadable unless the checkpoint is whole."""
    manifest = read_manifest(folder)
    for name, record in manifest.files.items():
        check_file(folder / name, record, name)
    for path, record in frozen_files(folder).items():
        check_file(path, record, f"the file of its frozen weights, {path},")
    return manifest


def check_file(path: Path, record: FileRecord, name: str) -> None:
    """Raises Unreadable, or Damaged, which calls the file `name`."""
    try:
        if (size := reread(path, path.stat).st_size) != record.size:
            raise Damaged(f"{name} has {size} bytes instead of {record.size}")
        sha256 = reread(path, lambda: _sha256_of(path))
    except (OSError, ValueError) as error:
        raise Damaged(f"{name} cannot be read: {getattr(error, 'strerror', error)}") from None
    if sha256 != record.sha256:
        raise Damaged(f"{name} does not match its checksum")


def _read(path: Path) -> bytes:
    return reread(path, path.read_bytes)


def _sha256_of(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(CHUNK_BYTES):
            digest.update(chunk)
            pulse.beat()
    return digest.hexdigest()
