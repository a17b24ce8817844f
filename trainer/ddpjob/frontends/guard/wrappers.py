"""Hooks into the script's own DDP wrappers, in two cases that plain DDP gets wrong.

If the script freezes or thaws parameters, DDP would fail or let the ranks drift apart. And with `static_graph=True`,
DDP fails if its first backward pass is under `no_sync`, as it may be after a resume.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from ddpjob.session.session import Session
from ddpjob.state import reducers

_ADMIT = "_ddpjob_admit"
_FIRST_ACCUMULATION = (
    "DDP with static_graph=True must average its first backward pass, so the first step after a resume sums its "
    "micro-batches in another order"
)


class _Admit:
    def __init__(self, admit: Callable[[str], None]) -> None:
        self.admit = admit

    def __reduce__(self) -> tuple[Any, ...]:
        """The script may copy or pickle its wrapper."""
        return type(None), ()


def look_after(ddp: DistributedDataParallel, session: Session, on_last_gradient: Callable[..., None]) -> None:
    if reducers.can_follow(ddp):
        session.extras.reducers.append(reducers.Reducers(ddp, on_last_gradient))
        vars(ddp)[_ADMIT] = _Admit(session.admit) if session.is_resuming else None
        ddp.register_forward_pre_hook(_before_forward)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _before_forward(ddp: Any, _: Any) -> None:
    if not torch.is_grad_enabled() or (followed := reducers.of(ddp)) is None:
        return
    followed.follow()
    if ddp.static_graph and not ddp.require_backward_grad_sync and not ddp._static_graph_delay_allreduce_enqueued:
        # DDP fails if its first backward pass is under `no_sync`. Averaging early gives the same mean.
        ddp.require_backward_grad_sync = True
        if (resumed := vars(ddp)[_ADMIT]) is not None:
            resumed.admit(_FIRST_ACCUMULATION)
