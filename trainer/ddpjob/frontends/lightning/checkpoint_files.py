"""Makes Lightning's `ModelCheckpoint` choose the same file names after a fault as it would without one.

`ModelCheckpoint` adds `-v1` to a name that is taken, and after a fault its folder already holds the files of the steps
that are being repeated. So we answer its question whether a file exists. If this `fit()` has written or removed the
file by now, that decides. Otherwise we repeat the first answer that any attempt gave.
"""

import contextlib
import json
import shutil
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

from ddpjob.files import replace_file
from ddpjob.frontends.calls.call import Call, Stage
from ddpjob.frontends.calls.patches import Patches
from ddpjob.frontends.lightning.parts import is_a
from ddpjob.wire.settings import JobSettings

FOLDER = ".lightning"
Method = Callable[..., Any]


class CheckpointFiles(Patches):
    # In force from the end of a call that was finished before, up to the next call.
    between_calls: ClassVar[Patches] = Patches()

    def __init__(self, trainer: Any, call: Call, output_dir: Path, index: int, first_step: int) -> None:
        """`index` is the call's place in the script."""
        super().__init__()
        # By path, whether the call has left a file there.
        self.touched: dict[str, bool] = {}
        self._trainer, self._call, self._folder, self._index = trainer, call, output_dir / FOLDER, index
        self._callbacks = [each for each in trainer.callbacks if is_a(each, "ModelCheckpoint")]
        self._file = self._folder / f"call-{index + 1}-from-step-{first_step}.json"
        self._first_answers: dict[str, bool] = {}
        job = JobSettings.from_environment()
        if trainer.is_global_zero and (call.stored is not None or job.furthest_step or job.attempt > 1):
            with contextlib.suppress(OSError, ValueError):
                self._first_answers = json.loads(self._file.read_bytes())
        for callback in self._callbacks:
            self.wrap(callback, "file_exists", self._exists)
            self.wrap(callback, "_save_checkpoint", self._save)
            self.wrap(callback, "_link_checkpoint", self._link)
            self.wrap(callback, "_remove_checkpoint", self._remove)
        if trainer.is_global_zero and index and call.stage is Stage.NEW:
            self._keep_inherited()

    def missing_best(self) -> str | None:
        """Only rank 0 is sure to see the files."""
        bests = [(each._fs, each.best_model_path) for each in self._callbacks if self._trainer.is_global_zero]
        return next((path for files, path in bests if path and not files.exists(path)), None)

    def stand_in_for_replaced(self) -> None:
        """For a `test()` after a call that was finished before: the next call may have replaced its best file."""
        kept = {path: copy for path in self._bests() if (copy := self._copy_of(path, self._index + 1)).exists()}

        def load(original: Method, path: Any, *arguments: Any, **options: Any) -> Any:
            return original(kept.get(str(path), path), *arguments, **options)

        if kept:
            self.between_calls.wrap(self._trainer.strategy, "load_checkpoint", load)

    def _keep_inherited(self) -> None:
        for path in self._bests():
            with contextlib.suppress(OSError):  # as when it lies in a bucket
                if not (copy := self._copy_of(path, self._index)).exists():
                    self._folder.mkdir(exist_ok=True)
                    shutil.copyfile(path, copy.with_suffix(".tmp")).replace(copy)

    def _bests(self) -> list[str]:
        return [each.best_model_path for each in self._callbacks if each.best_model_path]

    def _copy_of(self, path: str, index: int) -> Path:
        return self._folder / f"best-before-call-{index + 1}-{zlib.crc32(path.encode()):08x}.ckpt"

    def _exists(self, original: Method, path: Any, trainer: Any) -> bool:
        exists, path = bool(original(path, trainer)), str(path)
        if trainer.is_global_zero and path not in self.touched and path not in self._first_answers:
            self._first_answers[path] = exists
            with contextlib.suppress(OSError):  # the checkpoints report a full volume
                self._folder.mkdir(exist_ok=True)
                replace_file(self._file, json.dumps(self._first_answers))
        return bool(trainer.strategy.broadcast(self.touched.get(path, self._first_answers.get(path))))

    def _save(self, original: Method, trainer: Any, filepath: Any) -> None:
        self._call.allow_time()
        original(trainer, filepath)
        self.touched[str(filepath)] = True
        self._call.note_own_checkpoint()

    def _link(self, original: Method, trainer: Any, filepath: Any, linkpath: Any) -> None:
        original(trainer, filepath, linkpath)
        self.touched[str(linkpath)] = True

    def _remove(self, original: Method, trainer: Any, filepath: Any) -> None:
        original(trainer, filepath)
        self.touched[str(filepath)] = False
