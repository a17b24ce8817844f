"""Keeps a node's output folder and the job's bucket in step, for a job that sets `checkpoint.uri`.

Workers write only to a local folder. One thread sends and fetches ordinary files, and another sends checkpoints, so
that a restart never waits for a large checkpoint. Between two attempts every node first sends its own files and then
fetches those of the others, so that all ranks start with the same files.
"""

import contextlib
import functools
import re
import time
from collections.abc import Callable
from pathlib import Path

from ddpjob.agent.chores import Chore
from ddpjob.agent.output import say
from ddpjob.agent.setup.requirements import RESTORING_FILE
from ddpjob.errors import Error
from ddpjob.storage import shares
from ddpjob.storage.buckets import marks, unfinished_uploads
from ddpjob.storage.buckets.checkpoints import Checkpoints
from ddpjob.storage.buckets.client import Bucket, Refused, Unreachable
from ddpjob.storage.buckets.mirror import Mirror
from ddpjob.storage.buckets.sharded import Delivery
from ddpjob.storage.store import Store
from ddpjob.trackers import metrics_file
from ddpjob.wire.protocol import AgentConfig, Assignment, Checkpoint

_FILES_SECONDS, _CHECKPOINTS_SECONDS, _PROBE_SECONDS = 1.0, 0.5, 3.0
# A new job fails if its bucket gives no answer for this long. One that has run waits.
_FIRST_ANSWER_SECONDS = 20
# The workers' output, which no script needs back.
_KEPT_OUTPUT = re.compile(r"logs/[^/]+-[0-9a-f]{8}/attempt-\d+/")
# Every node has these in a run's folder, and rank 0's count.
_RANK_0_FILES = ("train.log", metrics_file.NAME)


class Mirroring:
    """For an output folder on a volume, where there is nothing to do."""

    def setup_problem(self) -> str | None:
        return None

    def problem(self) -> str | None:
        """Why the bucket is behind."""
        return None

    def is_ready(self) -> bool:
        """The other nodes may fetch this one's files."""
        return True

    def is_busy(self) -> bool:
        """What `flush` was called for is not in the bucket yet."""
        return False

    def may_start(self, attempt: int, assignment: Assignment) -> bool:
        return True

    def end_attempt(self, resumes: bool) -> None:
        """No worker is left. `resumes` says that the next attempt needs none of the script's own files for that."""

    def flush(self) -> None:
        pass

    def note_run(self, folder: Path) -> None:
        """A worker has said that its run's checkpoints, metrics and log go there."""

    def stored(self, store: Store, last: Checkpoint | None) -> Checkpoint | None:
        """The newest checkpoint of `store` that outlives this node. `last` is the newest in its local folder."""
        return last


class ToBucket(Mirroring):
    def __init__(self, config: AgentConfig, uri: str, scratch_dir: Path, on_change: Callable[[], None]) -> None:
        """Raises Error."""
        self._config = config
        self._bucket, self._folder = Bucket(uri), Path(config.output_dir)
        self._mirror = Mirror(self._bucket, self._folder, say)
        self._restoring = scratch_dir / RESTORING_FILE
        self._restoring.touch()
        self._started_at = time.monotonic()
        self._is_checked = self._is_restored = self._is_first = self._has_rank_0_files = self._ran_alone = False
        self._attempt = self._pulled_for = self._cleaned_for = 0
        self._resumes = False
        self._rank_0_files: frozenset[str] = frozenset()
        self._pushed = self._flushed = self._flushes = self._checked_for = 0
        self._sent: set[Path] = set()
        self._newest: dict[Path, Checkpoint] = {}
        self._sent_mark: bytes | None = None
        self._has_failed_a_checkpoint = False
        self._told: str | None = None
        self._files = Chore("files", self._exchange_files, _FILES_SECONDS, on_change)
        self._checkpoints = Chore("checkpoints", self._send_checkpoints, _CHECKPOINTS_SECONDS, on_change)
        self._probe = Chore("probe", self._probe_if_slow, _FILES_SECONDS, on_change)
        for chore in (self._files, self._checkpoints, self._probe):
            chore.start()

    def setup_problem(self) -> str | None:
        if self._is_checked or (failure := self._files.failure or self._probe.failure) is None:
            return None
        is_overdue = not self._config.has_run and time.monotonic() > self._started_at + _FIRST_ANSWER_SECONDS
        is_final = isinstance(failure, Refused) or is_overdue
        return f"{self._bucket.uri} cannot hold the job's output: {_cause(failure)}." if is_final else None

    def problem(self) -> str | None:
        failure = self._files.failure or self._checkpoints.failure or self._probe.failure
        text = (
            None
            if failure is None
            else (
                f"checkpoints and files are delayed. They wait on the node until they can go to {self._bucket.uri}: "
                f"{_cause(failure)}."
            )
        )
        if self._is_checked and bool(text) != bool(self._told):
            say(text or f"{self._bucket.uri} takes checkpoints and files again")
            self._told = text
        return text

    def is_ready(self) -> bool:
        return self._is_restored and (self._files.has_served(self._pushed) or self._cannot_wait())

    def is_busy(self) -> bool:
        return self._is_restored and not self._checkpoints.has_served(self._flushed)

    def may_start(self, attempt: int, assignment: Assignment) -> bool:
        if attempt != self._attempt:
            is_alone = len(assignment.addresses) == 1
            if is_alone and self._ran_alone and attempt == self._attempt + 1:  # the local folder is the original
                self._pulled_for = attempt
            self._is_first, self._ran_alone, self._attempt = assignment.node_rank == 0, is_alone, attempt
            self._files.ask()
        return self._pulled_for == attempt or self._cannot_wait()

    def end_attempt(self, resumes: bool) -> None:
        self._resumes = resumes
        self._pushed = self._files.ask()

    def flush(self) -> None:
        self._flushes += 1
        self._flushed = self._checkpoints.ask()

    def note_run(self, folder: Path) -> None:
        if folder.is_relative_to(self._folder):
            self._rank_0_files |= {str(folder.relative_to(self._folder) / name) for name in _RANK_0_FILES}

    def stored(self, store: Store, last: Checkpoint | None) -> Checkpoint | None:
        return self._newest.get(store.folder) if store.folder.is_relative_to(self._folder) else last

    def _cannot_wait(self) -> bool:
        """In an outage, a job that resumes from memory goes on with the files that each node has."""
        if is_late := self._resumes and (self._files.failure or self._probe.failure) is not None:
            self._pulled_for = self._attempt  # no file may change under running workers
        return is_late

    def _probe_if_slow(self, _: bool) -> None:
        """A transfer may take long or hang, and a small request tells which."""
        if any(chore.has_worked_for(_PROBE_SECONDS) for chore in (self._files, self._checkpoints)):
            with contextlib.suppress(Refused):
                Bucket(self._bucket.uri, _PROBE_SECONDS).find(marks.NAME)

    def _exchange_files(self, is_urgent: bool) -> None:
        if not self._is_checked:
            self._bucket.check()
            self._is_checked = True
        if not self._is_restored:
            self._mirror.pull(self._is_not_fetched)
            self._restoring.unlink()
            self._is_restored = True
        if (name := self._mirror.sending) is not None:
            self._abort_uploads(self._bucket, name)
            self._mirror.sending = None
        foreign = () if self._has_rank_0_files else self._rank_0_files
        if self._checked_for != (flushes := self._flushes):
            self._mirror.notice_losses()
            self._checked_for = flushes
        self._mirror.push(is_urgent, left_out=foreign)
        if self._pulled_for != (attempt := self._attempt):
            self._mirror.pull(lambda name: self._pulled_for == attempt or self._is_not_fetched(name), foreign)
            self._pulled_for = attempt
        if attempt:
            self._has_rank_0_files = self._is_first

    def _is_not_fetched(self, name: str) -> bool:
        return bool(_KEPT_OUTPUT.match(name))

    def _send_checkpoints(self, is_urgent: bool) -> None:
        if not self._is_restored:
            return
        if self._is_first and self._cleaned_for != (attempt := self._attempt):
            self._abort_uploads(self._bucket)  # of a node that was killed
            self._cleaned_for = attempt
        mark = marks.read_local(self._folder)
        has_shares = any(map(shares.waiting_in, self._mirror.stores))
        if not (is_urgent or mark != self._sent_mark or self._unsent() or has_shares):
            return
        waiting = self._unsent()
        # First the files, since a checkpoint may count on them: the lines of metrics.jsonl, or a Trainer's best model.
        self._files.wait_for(self._files.ask())
        for store, name in dict.fromkeys([*waiting, *self._unsent()]):
            self._send(store, name)
        for store in self._mirror.stores:
            for name, receipt in shares.waiting_in(store):
                self._send_share(store, name, Delivery(receipt, name))
        if mark is not None and mark != self._sent_mark:
            self._bucket.put(marks.NAME, mark)
        self._sent_mark = mark

    def _unsent(self) -> list[tuple[Path, str | None]]:
        """Each `checkpoints/` folder that has one, with its name."""
        folders = (Store(folder.parent) for folder in self._mirror.stores)
        return [
            (store.folder, name) for store in folders for name, path in store.latest().items() if path not in self._sent
        ]

    def _remote(self, store: Path) -> Checkpoints:
        run = store.parent.relative_to(self._folder)
        return Checkpoints(functools.reduce(Bucket.at, run.parts, self._bucket), self._config.keep)

    def _send_share(self, store: Path, name: str | None, delivery: Delivery) -> None:
        remote = self._remote(store)
        for key in delivery.keys if self._has_failed_a_checkpoint else ():  # the other nodes' uploads are under way
            self._abort_uploads(remote.bucket, key)
        self._has_failed_a_checkpoint = True
        if (whole := delivery.send(remote)) is not None and name is None:
            self._newest[store] = Checkpoint(whole.step, f"{store}/{whole.path}")
        self._has_failed_a_checkpoint = False

    def _send(self, store: Path, name: str | None) -> None:
        remote = self._remote(store)
        if self._has_failed_a_checkpoint:
            self._abort_uploads(remote.bucket)
        self._has_failed_a_checkpoint = True
        while (local := Store(store.parent).latest().get(name)) is not None:
            try:
                sent = remote.send(local, name)
            except FileNotFoundError:
                if local.exists():
                    raise
                continue  # a later commit has just replaced it
            self._sent = {each for each in self._sent if each.exists()} | {local}
            if name is None:
                self._newest[store] = Checkpoint(sent.step, f"{store}/{sent.path}")
            break
        self._has_failed_a_checkpoint = False

    def _abort_uploads(self, bucket: Bucket, name: str = "") -> None:
        try:
            unfinished_uploads.abort(bucket, name)
        except OSError as error:
            raise Unreachable(error.errno, "the server does not answer. Check the endpoint and the network") from None


def mirroring_for(config: AgentConfig, scratch_dir: Path, on_change: Callable[[], None]) -> Mirroring:
    """Raises Error."""
    return Mirroring() if config.output_uri is None else ToBucket(config, config.output_uri, scratch_dir, on_change)


def _cause(failure: OSError | Error) -> str:
    return str(getattr(failure, "strerror", None) or failure).removesuffix(".")
