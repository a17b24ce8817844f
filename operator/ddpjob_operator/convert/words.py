"""Expands `$(NAME)` and `$$` in a Kubeflow container's command, as Kubernetes would have.

A DDPJob passes its command on exactly as written, so the converter must do this. Where a variable's value is known only
in the pod, the command is wrapped in a shell that fills it in.
"""

import re
import shlex
from dataclasses import dataclass

from ddpjob_operator.spec.kubernetes import REFERENCE, Object

# What an agent sets for a command, whatever the pod's own variables say.
SET_BY_AGENT = (
    *("MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE", "RANK"),
    *("PET_MASTER_ADDR", "PET_MASTER_PORT", "PET_NNODES", "PET_NODE_RANK", "PET_NPROC_PER_NODE"),
)
# What only Kubeflow sets.
NOT_SET = (
    *("PET_RDZV_ENDPOINT", "PET_RDZV_BACKEND", "PET_RDZV_ID", "PET_RDZV_CONF", "PET_STANDALONE", "PET_MAX_RESTARTS"),
    "JOB_COMPLETION_INDEX",
)
SHELL_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_LONGEST_FILLED_IN = 1024


@dataclass(frozen=True)
class Variable:
    """One whose value is known only in the pod."""

    name: str
    # With envFrom there is no telling whether it exists. If not, Kubernetes leaves $(NAME) as it is.
    is_certain: bool = True

    @property
    def in_shell(self) -> str:
        return f'"${{{self.name}}}"' if self.is_certain else f'"${{{self.name}-\\$({self.name})}}"'


@dataclass(frozen=True)
class Word:
    parts: tuple[str | Variable, ...]

    @property
    def variables(self) -> list[Variable]:
        return [part for part in self.parts if isinstance(part, Variable)]

    @property
    def text(self) -> str:
        return "".join(part if isinstance(part, str) else f"$({part.name})" for part in self.parts)

    @property
    def in_shell(self) -> str:
        return "".join(shlex.quote(part) if isinstance(part, str) else part.in_shell for part in self.parts) or "''"


def literal(text: str) -> Word:
    return Word((text,) if text else ())


def expand(texts: list[str], container: Object) -> list[Word]:
    has_unseen = bool(container.get("envFrom"))
    known: dict[str, str | Variable] = {}
    for variable in container.get("env", []):  # a value sees only the variables before it
        name, value = variable["name"], _expand(variable.get("value", ""), known, has_unseen)
        is_fixed = not (variable.get("valueFrom") or value.variables or len(value.text) > _LONGEST_FILLED_IN)
        known[name] = value.text if is_fixed else Variable(name)
    known |= {name: Variable(name) for name in (*SET_BY_AGENT, *NOT_SET)}
    return [_expand(text, known, has_unseen) for text in texts]


def as_command(words: list[Word]) -> list[str]:
    """Through a shell only if there is a variable for it to fill in."""
    if any(word.variables for word in words):
        return ["sh", "-c", " ".join(["exec", *(word.in_shell for word in words)])]
    return [word.text for word in words]


def _expand(text: str, known: dict[str, str | Variable], has_unseen: bool) -> Word:
    parts: list[str | Variable] = []
    pending, position = "", 0
    for match in REFERENCE.finditer(text):
        pending, position, name = pending + text[position : match.start()], match.end(), match[1]
        may_exist = has_unseen and name is not None and SHELL_NAME.fullmatch(name)
        value = "$" if name is None else known.get(name, Variable(name, is_certain=False) if may_exist else match[0])
        if isinstance(value, str):
            pending += value
        else:
            parts, pending = [*parts, pending, value], ""
    return Word(tuple(part for part in (*parts, pending + text[position:]) if part))
