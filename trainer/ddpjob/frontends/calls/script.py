"""The script's calls of `train()` or `fit()`, one after the other, and which stored state each of them gets."""

import contextlib
import json
import linecache
import math
import os
import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, NamedTuple

import torch
import torch.distributed as dist

from ddpjob.errors import Error
from ddpjob.frontends.calls.call import Call, StoredCall
from ddpjob.frontends.rewind.loaders import Loaders
from ddpjob.frontends.rewind.passes import Pass
from ddpjob.session import output
from ddpjob.session.agent_link import AgentLink
from ddpjob.session.group import Group
from ddpjob.session.resume import Stored
from ddpjob.session.session import Session, prepare_process
from ddpjob.state.cursor import Cursor
from ddpjob.state.keys import Key, Kind
from ddpjob.wire.settings import JobSettings

_DIFFERENCES_SHOWN = 4


class OwnCheckpoint(NamedTuple):
    """One of the framework's, which the script asks to resume from."""

    path: str
    # -1 if it cannot be read, as after a kill in the middle of saving.
    step: int
    # It lies where this call saves, so an earlier attempt may have written it.
    is_among_outputs: bool


def is_left_alone(worker_pid: int) -> bool:
    """A call inside a call, one in a fork, and any in a script that uses the library itself."""
    if os.getpid() != worker_pid or (Script.active is not None and Script.active.is_in_call):
        return True
    source = "".join(linecache.getlines(getattr(sys.modules["__main__"], "__file__", "")))
    uses_library = Session.active is not None or re.search(r"^[^#\n]*\bddpjob\.(init|protect)\(", source, re.MULTILINE)
    return Script.active is None and bool(uses_library)


def watch_only(reason: str) -> None:
    """For a call that cannot be protected. It then runs as if there were no front end."""
    if Script.active is not None:
        Script.active.session.admit(f"a fault repeats one of the script's trainings in full, since {reason}")
    elif AgentLink.why_watched is None:
        AgentLink.why_watched = reason
        if os.environ.get("RANK", "0") == "0":
            print(f"ddpjob: after a fault this script starts from the top, since {reason}", file=sys.stderr)


def script_variables() -> dict[str, Any]:
    return vars(sys.modules["__main__"])


@contextlib.contextmanager
def protected_call(
    name: str, device: torch.device, settings: Mapping[str, Any], own: OwnCheckpoint | None
) -> Iterator[Call | None]:
    """Gives None for a call that is to run again as it is, with nothing saved. Collective.

    `name` is what the script has called. A stored state is loaded only if its `settings` were the same.
    """
    script = Script.active or Script(name, device)
    script.is_in_call = True
    try:
        texts = {key: json.dumps(value, default=lambda each: type(each).__name__) for key, value in settings.items()}
        script.call = script.next_call(texts, own)
        yield script.call
    except BaseException:
        if script.call is not None:
            script.call.abandon()
        raise
    finally:
        script.call, script.is_in_call = None, False
        script.session.counters.allow(math.inf)  # the code around the calls may take any time


class Script:
    # A process has one at most.
    active: ClassVar["Script | None"] = None

    def __init__(self, name: str, device: torch.device) -> None:
        prepare_process()
        if not dist.is_initialized() and (workers := int(os.environ.get("WORLD_SIZE", 1))) > 1:
            raise Error(
                f"this job has {workers} workers, and {name} would train a separate copy of the model in each. "
                "Let the trainer use DDP, or run the job with one worker. If the copies are meant, set protect: 'off'."
            )
        self._job = JobSettings.from_environment()
        group = Group.adopt(device)
        self.session = Session(name, group, self._job, None, Cursor(0, group.size))
        output.leave_seed(self._job, group)
        self.call: Call | None = None
        self.is_in_call = False
        self._newest = self.session.registry.stored
        self._calls = 0
        self._loaders = Loaders(self._before_batch, lambda: None)
        Script.active = self

    @property
    def index(self) -> int:
        """Of the latest call."""
        return self._calls - 1

    def next_call(self, settings: dict[str, str], own: OwnCheckpoint | None) -> Call | None:
        session, cursor, index = self.session, self.session.cursor, self._calls
        self._calls += 1
        session.counters.allow(math.inf)
        if is_behind := index < cursor.loop:
            stored = session.calls.kept(index)
        else:
            stored, self._newest = self._newest, None
        if index > cursor.loop:
            session.calls.keep(cursor.loop)
            cursor.reach_loop(index)
        state: StoredCall | None = stored.part.state_of(Key(Kind.GUARD, "0")) if stored and stored.part else None
        if is_behind and (state is None or state["place"] is not None):
            session.log.warning("the end of training call %d was not kept, so that call runs again", index + 1)
            return None
        if stored and state and not self._is_to_be_loaded(stored, state, settings, None if is_behind else own):
            stored.release()
            stored = state = None
        session.replace_registry(stored)
        call = Call(session, self._loaders, settings, state, None if index or own else self._job.init_from)
        if stored and state:
            self._explain_resume(call, stored, state)
        elif own is not None and own.is_among_outputs:
            call.admit(f"the script resumes from {own.path}, and a framework's own resume is not exact")
        return call

    def _is_to_be_loaded(
        self, stored: Stored, state: StoredCall, settings: dict[str, str], own: OwnCheckpoint | None
    ) -> bool:
        """Rank 0 decides. Collective."""
        was, session = state["settings"], self.session
        changed = [key for key in settings if was.get(key, settings[key]) != settings[key]]
        listed = "; ".join(
            f"{key} was {was[key]:.60} and is {settings[key]:.60}" for key in changed[:_DIFFERENCES_SHOWN]
        )
        listed, own_step = session.group.decide(0, lambda: (listed, own and own.step))
        if self._job.furthest_step:  # this job has written it, and also the few steps by which `own` may be ahead
            if listed and own is None and stored.workers == session.group.size:
                session.admit(f"the restarted script has other settings: {listed}", is_news=session.group.is_main)
            return True
        if own is not None and own_step >= 0 and (listed or own_step > state["step"]):
            session.log.info("%s is passed over for %s: %s", stored.origin, own.path, listed or "that one is newer")
            return False
        if listed:
            raise Error(
                f"{stored.origin} is of another model or other arguments ({listed}). Change them back to resume it. "
                "Or use another output folder, with checkpoint.initFrom if you want to start from its weights."
            )
        return True

    def _explain_resume(self, call: Call, stored: Stored, state: StoredCall) -> None:
        session = self.session
        if state["place"] is None:
            session.log.info(
                "training call %d has been finished before: its result is in %s", self._calls, stored.origin
            )
        if state["inexact"]:
            session.admit(state["inexact"], is_news=False)
        if call.has_other_size and state["place"] is not None:
            call.admit(
                f"step {session.cursor.step} was saved by {stored.workers} worker(s), and {session.group.size} "
                "carry on. The batches now differ"
            )

    def _before_batch(self, this: Pass) -> None:
        if self.call is not None:
            self.call.before_batch(this)
