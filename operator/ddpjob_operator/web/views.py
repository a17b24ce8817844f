"""Renders the page's views. Names, messages and tracebacks are users' text, and the templates escape all of it."""

import urllib.parse
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Any, get_args

from rich.filesize import decimal

from ddpjob_operator.client.advice import advice_for, message_of
from ddpjob_operator.client.checkpoints import checkpoints_in
from ddpjob_operator.client.job import Job
from ddpjob_operator.report import wording
from ddpjob_operator.report.goodput import split
from ddpjob_operator.report.page import environment_for
from ddpjob_operator.report.timeline import lifetime_of, timeline_of
from ddpjob_operator.spec.dump import dump_yaml
from ddpjob_operator.spec.status import FailureRecord, JobStatus, Phase
from ddpjob_operator.web.places import Place, key_of

TABS = ("overview", "logs", "stacks", "profile", "checkpoints", "events", "manifest")
MAX_COMPARED = 8


@dataclass(frozen=True)
class RankCell:
    rank: int
    # "failed", "slow", "debugged" or "".
    kind: str
    note: str


@dataclass(frozen=True)
class NodeRow:
    pod: str
    machine: str | None
    ranks: list[RankCell]


class Views:
    def __init__(self, place: Place) -> None:
        self._place = place
        self._templates = environment_for("ddpjob_operator.web")
        self._templates.filters.update(
            age=_age, key=key_of, url=url_of, size=decimal, left=_seconds_left, message=message_of
        )
        self._templates.globals.update(place=place)

    def render(self, template: str, **values: Any) -> str:
        return self._templates.get_template(f"{template}.html").render(**values)

    def jobs(self, query: Mapping[str, str]) -> str:
        everything = sorted(self._place.jobs(), key=lambda job: wording.in_utc(job.created), reverse=True)
        wanted = {name: query.get(name, "") for name in ("search", "phase", "protection")}
        rows = [(job, self._place.owner_of(job)) for job in everything]
        shown = [(job, owner) for job, owner in rows if _passes(job, owner, **wanted)]
        return self.render("jobs", rows=shown, total=len(everything), phases=get_args(Phase), **wanted)

    def job(self, key: str, tab: str, query: Mapping[str, str]) -> str:
        job = self._place.get(key)
        values: dict[str, Any] = {"job": job, "status": job.status, "advice": advice_for(job), "tabs": TABS, "tab": tab}
        if tab == "overview":
            status = job.status
            now = datetime.now(timezone.utc) if status.current_attempt else None
            values |= {"timeline": timeline_of(status, now), "lifetime": lifetime_of(status), "nodes": _grid_of(job)}
            values["parts"] = split(status.goodput) if status.goodput else []
        elif tab == "logs":
            values["asked"] = {name: query.get(name, "") for name in ("search", "rank", "attempt", "tail")}
        elif tab == "events":
            values["events"] = self._place.events_of(job)[::-1]
        elif tab == "manifest":
            values["text"] = dump_yaml([{name: value for name, value in job.manifest.items() if name != "status"}])
        return self.render(tab, **values)

    def checkpoints(self, key: str) -> str:
        job = self._place.get(key)
        if not job.status.attempt:
            return self.render("checkpoint_list", job=job, checkpoints=[])
        with self._place.open_output(job) as output:
            return self.render("checkpoint_list", job=job, checkpoints=checkpoints_in(output))


def _passes(job: Job, owner: str, search: str, phase: str, protection: str) -> bool:
    text = f"{job.name} {job.namespace or ''} {owner} {job.status.reason} {job.status.message}".lower()
    is_found = all(word in text for word in search.lower().split())
    return is_found and phase in ("", job.status.phase) and protection in ("", job.status.protection)


def _grid_of(job: Job) -> list[NodeRow]:
    """Between attempts and afterwards, it shows the pods that the job last had."""
    status, workers, failure = job.status, job.spec.workers, job.status.last_failure
    if (attempt := status.current_attempt) is not None:
        nodes = [(each.pod, each.node, each.loss) for each in attempt.members]
    else:
        nodes = [(each.name, None, None) for each in status.pods if not each.spare]
    marks = {each.rank: ("slow", f"{each.slowdown - 1:.0%} slower") for each in status.stragglers}
    marks |= {each.rank: ("debugged", "at a breakpoint") for each in status.breakpoints or ()}

    def cell(rank: int, pod: str, loss: FailureRecord | None) -> RankCell:
        if loss is not None:
            return RankCell(rank, "failed", loss.reason)
        if rank not in marks and failure is not None and (failure.rank, failure.pod) == (rank, pod):
            return RankCell(rank, "failed", f"failed in attempt {failure.attempt}")
        if rank not in marks and failure is not None and failure.rank is None and _has_place_of(pod, failure.pod):
            return RankCell(rank, "failed", f"{failure.reason} in attempt {failure.attempt}")
        return RankCell(rank, *marks.get(rank, ("", "")))

    return [
        NodeRow(pod, machine, [cell(rank, pod, loss) for rank in range(index * workers, (index + 1) * workers)])
        for index, (pod, machine, loss) in enumerate(nodes)
    ]


def _has_place_of(pod: str, other: str | None) -> bool:
    """A successor's name differs only in its last part."""
    return pod.rpartition("-")[0] == (other or "").rpartition("-")[0]


def _seconds_left(status: JobStatus) -> float | None:
    progress = status.progress
    if status.phase != "Running" or progress is None or not (progress.steps_per_second and progress.total_steps):
        return None
    return max(0, progress.total_steps - progress.step) / progress.steps_per_second


def _age(moment: datetime) -> str:
    return wording.duration(round(max(0.0, (datetime.now(timezone.utc) - wording.in_utc(moment)).total_seconds())))


def url_of(job: Job) -> str:
    return f"/jobs/{urllib.parse.quote(key_of(job), safe='')}"
