"""A checkpoint's `manifest.json`, and the check of a folder against it."""

import hashlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path

from ddpjob.errors import Error

FORMAT = 2
MANIFEST = "manifest.json"
MODEL_FILE = "model.safetensors"
STATE_FILE = "state.pt"
CHUNK_BYTES = 2**20


def rank_file(rank: int) -> str:
    """It holds the state that is one rank's own. Format 1 has no such files."""
    return f"rank-{rank}.safetensors"


class Damaged(Exception):
    """The folder is not what was written. An earlier checkpoint may still be whole."""


@dataclass(frozen=True)
class FileRecord:
    size: int
    sha256: str


@dataclass(frozen=True)
class Manifest:
    step: int
    attempt: int
    # When the state was copied, in seconds since 1970.
    time: float
    files: dict[str, FileRecord]

    def as_json(self) -> str:
        return json.dumps({"format": FORMAT, **asdict(self)}, indent=2) + "\n"


def read_manifest(folder: Path) -> Manifest:
    try:
        raw = json.loads((folder / MANIFEST).read_bytes())
        if raw["format"] > FORMAT:
            raise Error(
                f"the checkpoint {folder} has format {raw['format']}, and this ddpjob reads formats up to {FORMAT}. "
                "Upgrade ddpjob, or choose another output folder. The checkpoint was left as it is."
            )
        files = {name: FileRecord(int(file["size"]), str(file["sha256"])) for name, file in raw["files"].items()}
        if (
            raw["format"] not in range(1, FORMAT + 1)
            or STATE_FILE not in files
            or any(Path(name).name != name for name in files)
        ):
            raise ValueError
        return Manifest(int(raw["step"]), int(raw["attempt"]), float(raw["time"]), files)
    except OSError as error:
        raise Damaged(f"{MANIFEST} cannot be read: {error.strerror}") from None
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError):
        raise Damaged(f"{MANIFEST} is not a checkpoint's manifest") from None


def verify(folder: Path) -> Manifest:
    """Reads every byte. Raises Damaged unless the folder is whole."""
    manifest = read_manifest(folder)
    for name, record in manifest.files.items():
        digest = hashlib.sha256()
        try:
            if (size := (folder / name).stat().st_size) != record.size:
                raise Damaged(f"{name} has {size} bytes instead of {record.size}")
            with (folder / name).open("rb") as file:
                while chunk := file.read(CHUNK_BYTES):
                    digest.update(chunk)
        except (OSError, ValueError) as error:
            raise Damaged(f"{name} cannot be read: {getattr(error, 'strerror', error)}") from None
        if digest.hexdigest() != record.sha256:
            raise Damaged(f"{name} does not match its checksum")
    return manifest
