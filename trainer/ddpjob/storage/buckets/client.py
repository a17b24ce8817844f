"""Our client for S3, GCS and Azure. It puts, reads, lists and deletes the objects under a URI, through obstore.

Every call has a deadline. Every failure becomes an OSError in our own words, since a server's may quote an access key.
"""

import collections
import contextlib
import copy
import datetime
import errno
import itertools
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any, NamedTuple

from ddpjob.errors import Error
from ddpjob.uris import why_no_uri

# A transfer holds `_STREAMS` parts in memory.
PART_BYTES, _STREAMS = 2**24, 6
# Smaller, since obstore holds a range twice while it joins its pieces.
_RANGE_BYTES = 2**23
_MAX_PARTS = 9000
# Few, since the callers try again themselves, and say meanwhile what is wrong.
_RETRIES = 3
# In a pod whose image is the user's own, obstore lies beside the agent.
_KIT = Path(__file__).parents[4] / "agent"
_NO_BUCKET = re.compile(r"NoSuchBucket|ContainerNotFound|bucket does not exist")
_CODE = re.compile(r"<Code>(\w{1,60})</Code>|status code: (\d{3}[A-Za-z ]{0,30})")
_CLIENT_ERROR = re.compile(r"status code: (400|401|403|405)|redirect")
_NETWORK_CAUSE = re.compile(r"Connection refused|Connection reset|timed out|dns error|certificate", re.IGNORECASE)


class Refused(OSError):
    """The server has answered, and would give the same answer again."""


class Unreachable(OSError):
    """The server gives no answer, or has a fault of its own."""


class Entry(NamedTuple):
    size: int
    # Changes whenever the object does.
    version: str
    time: float


class Bucket:
    def __init__(self, uri: str, request_seconds: float = 60) -> None:
        """Sends nothing. Keys and the endpoint come from the environment. Raises Error."""
        if reason := why_no_uri(uri):
            raise Error(f"{reason}.")
        scheme, _, rest = uri.partition("://")
        name, _, prefix = rest.partition("/")
        self.uri = uri.rstrip("/")
        self._prefix = f"{prefix.rstrip('/')}/".removeprefix("/")
        # Plain HTTP is used only for an endpoint that the user has given with http://.
        options = {"allow_http": True, "timeout": (deadline := datetime.timedelta(seconds=request_seconds))}
        retries = {"max_retries": _RETRIES, "retry_timeout": deadline}
        try:
            self._store = _obstore().store.from_url(f"{scheme}://{name}", retry_config=retries, client_options=options)
        except _obstore().exceptions.BaseError as error:
            cause = _without_keys(str(error).partition("\n")[0])
            raise Error(f"{uri} cannot be used: {cause}. Check the variables that hold its keys.") from None

    def at(self, folder: str) -> "Bucket":
        inner = copy.copy(self)
        inner.uri, inner._prefix = f"{self.uri}/{folder}", f"{self._prefix}{folder}/"
        return inner

    def list(self) -> dict[str, Entry]:
        """All objects, by their names below the URI. Those are the server's, so see `path_in` before you write one."""
        with self._translating():
            found = [each for page in self._store.list(self._prefix or None, chunk_size=1000) for each in page]
        return {each["path"].removeprefix(self._prefix): _entry_of(each) for each in found}

    def find(self, name: str) -> Entry | None:
        with contextlib.suppress(FileNotFoundError), self._translating():
            return _entry_of(self._store.head(self._prefix + name))
        return None

    def read(self, name: str) -> bytes:
        """For a small object."""
        with self._translating():
            return bytes(self._store.get(self._prefix + name).bytes())

    def read_range(self, name: str, offset: int, size: int) -> memoryview:
        with self._translating():
            return memoryview(self._store.get_range(self._prefix + name, start=offset, length=size))

    def open(self, name: str, size: int) -> tuple[Mapping[str, str], Iterator[memoryview]]:
        """An object's attributes and its bytes, all of one version. Several ranges are read at once."""

        def get(start: int, **conditions: str) -> Any:
            span = {"range": (start, start + _RANGE_BYTES)} if size > _RANGE_BYTES else {}
            return self._store.get(self._prefix + name, options={**span, **conditions})

        with self._translating():
            first = get(0)
        meta, attributes = first.meta, first.attributes

        def part(start: int) -> memoryview:
            with self._translating():
                try:
                    return memoryview((get(start, if_match=meta["e_tag"]) if start else first).bytes())
                except _obstore().exceptions.PreconditionError:
                    # Some servers give this answer for a deleted object too. Then `head` raises FileNotFoundError.
                    self._store.head(self._prefix + name)
                    raise

        def parts() -> Iterator[memoryview]:
            starts = iter(range(0, meta["size"] if size > _RANGE_BYTES else 1, _RANGE_BYTES))
            with ThreadPoolExecutor(_STREAMS, "ddpjob-bucket") as pool:
                coming = collections.deque(pool.submit(part, start) for start in itertools.islice(starts, _STREAMS))
                while coming:
                    yield coming.popleft().result()
                    coming.extend(pool.submit(part, start) for start in itertools.islice(starts, 1))

        return attributes, parts()

    def put(
        self, name: str, data: bytes | IO[bytes] | Iterable[bytes], size: int = 0, attributes: Mapping[str, str] = {}
    ) -> str:
        """The object appears whole or not at all. Returns its version."""
        with self._translating():
            result = self._store.put(
                self._prefix + name,
                data,
                attributes=dict(attributes),
                use_multipart=size > PART_BYTES,
                chunk_size=max(PART_BYTES, size // _MAX_PARTS),
                max_concurrency=_STREAMS,
            )
        return str(result["e_tag"]).strip('"')

    def delete(self, names: Iterable[str]) -> None:
        for name in names:  # one by one, since not every store can delete several at once
            with contextlib.suppress(FileNotFoundError), self._translating():
                self._store.delete(self._prefix + name)

    def check(self) -> None:
        """Does all that a job will do. Raises Refused or Unreachable."""
        probe = self.at(f".probe-{os.urandom(4).hex()}")
        probe.list()  # first, since some servers make a missing bucket at a write
        probe.put("file", b"ddpjob")
        probe.read("file")
        probe.delete(["file"])

    def address(self) -> str:
        """A signed URL of an object that need not exist, from which the endpoint and the region can be read."""
        with self._translating():
            return str(_obstore().sign(self._store, "GET", "object", datetime.timedelta(seconds=1)))

    @property
    def prefix(self) -> str:
        return self._prefix

    @contextlib.contextmanager
    def _translating(self) -> Iterator[None]:
        exceptions = _obstore().exceptions
        try:
            yield
        except (exceptions.BaseError, FileNotFoundError) as error:
            text = str(error)
            found = sorted(_CODE.findall(text), reverse=True)
            code = "".join(found[0]).strip() if found else type(error).__name__
            if _NO_BUCKET.search(text):
                raise Refused(errno.ENODEV, "the bucket does not exist. Create it, or mend the URI") from None
            if isinstance(error, FileNotFoundError):
                raise FileNotFoundError(errno.ENOENT, "there is no such object") from None
            denied = exceptions.PermissionDeniedError | exceptions.UnauthenticatedError
            if isinstance(error, denied) or _CLIENT_ERROR.search(text):
                fix = "Check the keys and the region, and that the keys may list, read, write and delete there"
                raise Refused(errno.EACCES, f"the server refuses ({code}). {fix}") from None
            cause = code if found else next(iter(_NETWORK_CAUSE.findall(text)), "the request failed").lower()
            fix = "Check the endpoint and the network, and that there are keys"
            raise Unreachable(errno.EHOSTUNREACH, f"the server does not answer ({cause}). {fix}") from None


def path_in(folder: Path, name: str) -> Path | None:
    """Where the object of that name goes. None if that would be outside `folder`, also by way of a link."""
    path = folder / name
    is_plain = "\0" not in name and all(part not in ("", ".", "..") for part in name.split("/"))
    return path if is_plain and path.parent.resolve().is_relative_to(folder.resolve()) else None


def _entry_of(meta: Mapping[str, Any]) -> Entry:
    return Entry(meta["size"], str(meta["e_tag"]).strip('"'), meta["last_modified"].timestamp())


def _without_keys(text: str) -> str:
    for name, value in os.environ.items():
        if value and name.startswith(("AWS_", "AZURE_", "GOOGLE_")) and re.search("KEY|SECRET|TOKEN|SAS", name):
            text = text.replace(value, f"${name}")
    return text[:300]


def _obstore() -> Any:
    if (_KIT / "obstore").is_dir() and str(_KIT) not in sys.path:
        sys.path.append(str(_KIT))
    try:
        import obstore.store
    except ImportError as error:
        raise Error(f"a bucket needs obstore, and with it Python 3.11 or later on glibc: {error}.") from None
    return obstore
