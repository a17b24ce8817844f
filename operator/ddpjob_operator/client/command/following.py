"""`--follow` of `submit` and `retry`: shows the output and progress of a job on the cluster until it ends."""

import threading

from ddpjob_operator.client.command import summary
from ddpjob_operator.client.command.terminal import say
from ddpjob_operator.client.command.view import open_view
from ddpjob_operator.client.job import Job
from ddpjob_operator.client.on_cluster import Client
from ddpjob_operator.errors import Error
from ddpjob_operator.lifecycle.blame import cut_off_in_words
from ddpjob_operator.spec.status import JobStatus

# Pods' logs arrive further apart than the output of processes on one machine.
_HOLD_SECONDS = 1.5


def follow(client: Client, job: Job) -> int:
    """Returns the exit code."""
    with open_view(_HOLD_SECONDS) as view:

        def pass_lines() -> None:
            try:
                for line in client.logs(job.name, follow=True):
                    view.show_line(line)
            except Error as error:
                view.say(f"warning: no output can be shown: {error}")

        reader = threading.Thread(target=pass_lines, daemon=True)
        reader.start()
        before = JobStatus()
        for now in client.watch(job.name):
            for message in _news(before, now.status):
                view.say(message)
            view.show_status(now.spec, now.status)
            before = now.status
        reader.join()
    if before.phase == "Failed":
        say(f"{before.reason}: {before.message}")
    for line in summary.conclusion(before):
        say(line)
    return int(before.phase == "Failed")


def _news(before: JobStatus, status: JobStatus) -> list[str]:
    news = []
    if status.last_failure not in (None, before.last_failure) and status.last_failure and not status.is_final:
        news.append(f"{status.last_failure.reason}: {status.last_failure.summary}")
        news += [f"  {cut_off_in_words(status.last_failure)}"] * bool(status.last_failure.cut_off)
    is_told = status.is_final or status.reason == "Fault" or (news and status.message in news[0])
    if status.message and (status.reason, status.message) != (before.reason, before.message) and not is_told:
        news.append(status.message if status.phase == "Running" else f"{status.reason}: {status.message}")
    named = {straggler.rank for straggler in before.stragglers}
    return news + [summary.straggler(each) for each in status.stragglers if each.rank not in named]
