"""Turns a Kubeflow job's Kueue labels and its choice of gang scheduler into the DDPJob's `scheduling`."""

from ddpjob_operator.convert.draft import Draft
from ddpjob_operator.convert.fields import Fields
from ddpjob_operator.spec.kubernetes import Object

_KUEUE = "kueue.x-k8s.io/"
_QUEUE, _PRIORITY = f"{_KUEUE}queue-name", f"{_KUEUE}priority-class"
_GANGS = {"volcano": "volcano", "scheduler-plugins-scheduler": "coscheduling"}


def take_scheduling(draft: Draft, metadata: Object, written: Fields) -> Object:
    """The DDPJob's `scheduling`. `written` is where the job's metadata stands."""
    queue, gang = _take_queue(draft, metadata, written), _take_gang(draft)
    return {"queue": queue, "gang": gang, "volcanoQueue": draft.volcano_queue if gang == "volcano" else None}


def _take_queue(draft: Draft, metadata: Object, written: Fields) -> str:
    pod_labels = draft.pod.metadata["labels"]
    named = [holder.pop(_QUEUE, "") for holder in (metadata["labels"], metadata["annotations"], pod_labels)]
    queue: str = next(filter(None, named), "")
    # Kueue sees a DDPJob's pods, and not the job.
    if _PRIORITY in metadata["labels"]:
        pod_labels[_PRIORITY] = metadata["labels"].pop(_PRIORITY)
    for key in ("labels", "annotations"):
        for name in [name for name in metadata[key] if name.startswith(_KUEUE)]:
            del metadata[key][name]
            written.note("left out: Kueue sees a DDPJob's pods, and not the job", key, name)
    if queue and draft.settled.pop("suspend", False):
        written.note("suspend left out: Kueue holds a DDPJob's pods back, and would never resume the job", "labels")
    if queue and (draft.min_nodes or draft.nodes) < draft.nodes:
        draft.min_nodes = None
        written.note(f"in a Kueue queue the job is not elastic: it needs all {draft.nodes} nodes", "labels", _QUEUE)
    return queue


def _take_gang(draft: Draft) -> str:
    scheduler = draft.pod.spec.get("schedulerName", "")
    gang = _GANGS.get(scheduler, draft.gang)
    if scheduler == "volcano":
        del draft.pod.spec["schedulerName"]
    if draft.gang_size is not None:
        (size, written), fewest = draft.gang_size, draft.min_nodes or draft.nodes
        if not gang:
            advice = "the file names no gang scheduler. Set scheduling.gang to volcano or coscheduling"
            written.note(f"left out: {advice}", "minAvailable")
        elif size != fewest:
            written.note(f"left out: the gang has the {fewest} nodes that the job needs", "minAvailable")
    return gang
