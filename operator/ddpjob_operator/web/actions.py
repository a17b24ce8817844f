"""Carries out what the page's buttons ask for, such as suspend, scale and download.

Each action is a call of the Python client, so on a cluster Kubernetes decides whether the user may do it.
"""

import secrets
import shutil
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from ddpjob_operator.client import downloading
from ddpjob_operator.client.job import Job
from ddpjob_operator.errors import Error
from ddpjob_operator.web.door import API
from ddpjob_operator.web.fields import whole_number
from ddpjob_operator.web.places import Place
from ddpjob_operator.web.views import Views, url_of

# "said" is shown as a notice, "html" below the button, "go" is the next view, and "file" is downloaded.
Outcome = dict[str, str]

_OFFER_SECONDS = 3 * 3600


class Actions:
    def __init__(self, place: Place, views: Views, scratch_dir: Path) -> None:
        # What the browser may download, by a random name. A folder goes as a tar archive.
        self.files: dict[str, Path] = {}
        self._offered_at: dict[str, float] = {}
        self._place, self._views, self._scratch_dir = place, views, scratch_dir
        self._by_name: dict[str, Callable[[Job, Mapping[str, str]], Outcome]] = {
            "suspend": self._suspend,
            "resume": self._resume,
            "scale": self._scale,
            "save": self._save,
            "retry": self._retry,
            "delete": self._delete,
            "stacks": self._stacks,
            "profile": self._profile,
            "download": self._download,
        }

    def do(self, key: str, action: str, fields: Mapping[str, str]) -> Outcome:
        if action not in self._by_name:
            raise Error(f"there is no action {action!r}")
        job = self._place.get(key)
        if fields.get("uid", job.uid) != job.uid:
            raise Error(f"another job has taken the name {job.name} meanwhile. Look at it, and try again")
        return self._by_name[action](job, fields)

    def forget_old_files(self) -> None:
        for name, path in list(self.files.items()):
            if time.monotonic() > self._offered_at[name] + _OFFER_SECONDS:
                del self.files[name], self._offered_at[name]
                shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink(missing_ok=True)

    def _suspend(self, job: Job, _: Mapping[str, str]) -> Outcome:
        self._place.client_of(job).suspend(job.name)
        ending = "" if job.is_kept else " It has no volume and no bucket, so it will start over when it is resumed."
        return {"said": f"The job stops after its current step.{ending}"}

    def _resume(self, job: Job, _: Mapping[str, str]) -> Outcome:
        self._place.client_of(job).resume(job.name)
        return {"said": "The job carries on."}

    def _scale(self, job: Job, fields: Mapping[str, str]) -> Outcome:
        scaled = self._place.client_of(job).scale(job.name, nodes := whole_number(fields, "nodes"))
        lowered = f" minNodes is now {nodes} too." * (scaled.spec.min_nodes != job.spec.min_nodes)
        return {"said": f"The job goes on with {nodes} node(s).{lowered}"}

    def _save(self, job: Job, _: Mapping[str, str]) -> Outcome:
        return {"said": f"Step {self._place.client_of(job).save(job.name).step:,} is saved."}

    def _retry(self, job: Job, _: Mapping[str, str]) -> Outcome:
        return {"go": url_of(self._place.client_of(job).retry(job.name))}

    def _delete(self, job: Job, _: Mapping[str, str]) -> Outcome:
        self._place.client_of(job).delete(job.name)
        return {"go": "/"}

    def _stacks(self, job: Job, _: Mapping[str, str]) -> Outcome:
        return {"html": self._views.render("stack_groups", groups=self._place.client_of(job).stacks(job.name))}

    def _profile(self, job: Job, fields: Mapping[str, str]) -> Outcome:
        found = self._place.client_of(job).profile(job.name, whole_number(fields, "steps"), path=self._new_folder())
        links = {each.rank: self._offer(each.trace) for each in found.ranks}
        return {"html": self._views.render("profile_result", profile=found, links=links)}

    def _download(self, job: Job, fields: Mapping[str, str]) -> Outcome:
        """By way of this machine's disk, so that the browser gets only a checkpoint that was found whole."""
        path = fields.get("path", "")
        folder = self._new_folder() / f"{job.name}-{Path(path).name}"
        try:
            downloading.download(lambda: self._place.open_output(job), folder, only=path, quiet=True)
        except Error:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        return {"file": self._offer(folder)}

    def _new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self._scratch_dir))

    def _offer(self, path: Path) -> str:
        self._offered_at[name := secrets.token_urlsafe()] = time.monotonic()
        self.files[name] = path
        return f"{API}/files/{name}"
