"""Renders the report's HTML from Jinja templates. Names and messages come from users, so all text is escaped."""

import jinja2

from ddpjob_operator.report import wording
from ddpjob_operator.report.charts import lay_out
from ddpjob_operator.report.curves import Curve
from ddpjob_operator.report.goodput import split
from ddpjob_operator.report.timeline import lifetime_of, timeline_of
from ddpjob_operator.spec.status import JobStatus


def environment_for(*packages: str) -> jinja2.Environment:
    """With the templates of `packages`, and the report's."""
    loaders = [jinja2.PackageLoader(package) for package in (*packages, "ddpjob_operator.report")]
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader(loaders),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        number=wording.number, duration=wording.duration, moment=wording.moment, grouped="{:,}".format
    )
    return environment


def render(name: str, status: JobStatus | None, curves: dict[str, Curve], notes: list[str]) -> str:
    timeline = timeline_of(status) if status else None
    faults = timeline.faults_at_a_step if timeline else []
    return (
        environment_for()
        .get_template("report.html")
        .render(
            name=name,
            status=status,
            lifetime=lifetime_of(status) if status else None,
            notes=notes,
            timeline=timeline,
            faults=faults,
            charts=lay_out(curves, [fault.last_step for fault in faults if fault.last_step is not None]),
            parts=split(status.goodput) if status and status.goodput else [],
        )
    )
