"""Warns where a converted file still mentions Kubeflow's host names, labels or variables, which a DDPJob lacks."""

import re

from ddpjob_operator.convert.fields import Fields, leaves
from ddpjob_operator.convert.words import NOT_SET
from ddpjob_operator.spec.documents import FieldPath, dotted
from ddpjob_operator.spec.kubernetes import Object

_LABELS = r"(training\.kubeflow\.org|jobset\.sigs\.k8s\.io)/[-a-z]+|batch\.kubernetes\.io/job-completion-index"


def note_traces(output: Object, job_names: list[str], written: Fields) -> None:
    # A name may come from a variable, or the job may have been renamed since.
    names = "|".join([*map(re.escape, job_names), r"\$[({]\w{1,64}[)}]"])
    hosts = rf"(?<![-\w])({names})-((master|worker)-\d+|node-0-\d+)\b|(?<![-\w])[-\w]{{1,63}}-(master|worker)-0\b"
    advice = {
        hosts: "a DDPJob's pods have no such host name. Use MASTER_ADDR, or DDPJOB_NODE_IPS",
        _LABELS: "a DDPJob's pods have the labels ddpjob.dev/job and ddpjob.dev/index instead",
        rf"\b({'|'.join(NOT_SET)})\b": "a DDPJob does not set it. Use MASTER_ADDR, MASTER_PORT and RANK",
    }
    sources = [(path, f"{dotted(path)} {value}") for path, value in leaves(written.document.content)]
    for path, value in leaves({key: part for key, part in output.items() if key != "metadata"}):
        for pattern, fix in advice.items():
            for trace in dict.fromkeys(match[0] for match in re.finditer(pattern, f"{dotted(path)} {value}")):
                written.note(f"mentions {trace}: {fix}", *_where(trace, value, sources))


def _where(trace: str, value: object, sources: list[tuple[FieldPath, str]]) -> FieldPath:
    holders = [(path, text) for path, text in sources if trace in text and path[0] not in ("metadata", "status")]
    unchanged = [path for path, text in holders if text.endswith(f" {value}")]
    return next(iter(unchanged or [path for path, _ in holders]), ())
