"""Decides which stored state each `train()` or `fit()` of a script gets.

A script may train several times, as in a k-fold, and a restarted script makes those calls again. A call that had
finished loads its final state in place of training, and the interrupted one resumes. This module also decides between
ddpjob's state and a framework's own checkpoint, when the script asks to resume from one.
"""

import contextlib
import functools
import linecache
import os
import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, NamedTuple

import torch
import torch.distributed as dist

from ddpjob.errors import Error
from ddpjob.frontends.calls.call import Call, StoredCall, separate_copies
from ddpjob.frontends.calls.settings import Settings, as_texts, differences
from ddpjob.frontends.rewind.loaders import Loaders
from ddpjob.frontends.rewind.passes import Pass
from ddpjob.session import output
from ddpjob.session.agent_link import AgentLink
from ddpjob.session.group import Group
from ddpjob.session.session import Session, prepare_process
from ddpjob.session.stored import Stored
from ddpjob.state.cursor import Cursor
from ddpjob.state.keys import Key, Kind
from ddpjob.wire.settings import JobSettings


class OwnCheckpoint(NamedTuple):
    """One of the framework's, which the script asks to resume from."""

    path: str
    # -1 if it cannot be read, as after a kill in the middle of saving.
    step: int
    # It lies where this call saves, so an earlier attempt may have written it.
    is_among_outputs: bool


class _Match(NamedTuple):
    stored: Stored
    state: StoredCall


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
) -> Iterator[Call]:
    """`name` is what the script has called. A stored state is loaded only if it has these `settings`. Collective."""
    script = Script.active or Script(name, device)
    script.is_in_call = True
    try:
        script.call = script.next_call(as_texts(settings), own)
        yield script.call
    except BaseException:
        if script.call is not None:
            script.call.abandon()
        raise
    finally:
        script.call, script.is_in_call = None, False
        script.session.allow_any_time()  # the code around the calls may take any time


class Script:
    # A process has one at most.
    active: ClassVar["Script | None"] = None

    def __init__(self, name: str, device: torch.device) -> None:
        prepare_process()
        if not dist.is_initialized() and (workers := int(os.environ.get("WORLD_SIZE", 1))) > 1:
            raise separate_copies(workers, "Let the trainer use DDP")
        self._job = JobSettings.from_environment()
        group = Group.adopt(device)
        self.session = Session(name, group, self._job, None, Cursor(0, group.size))
        output.leave_seed(self._job, group)
        self.call: Call | None = None
        self.is_in_call = False
        self._newest = self.session.registry.stored
        # The calls of earlier attempts whose states no call of this one has had.
        self._unused = list(range(self.session.cursor.loop + 1)) if self._newest else []
        self._loaders = Loaders(self._before_batch, lambda: None)
        Script.active = self

    def next_call(self, settings: Settings, own: OwnCheckpoint | None) -> Call:
        session, cursor = self.session, self.session.cursor
        session.allow_any_time()
        match, passed_over = self._find_state(settings, own)
        goal = None if self._job.furthest_step else self._job.from_step
        if goal is not None and match is None and own is not None and own.is_among_outputs and own.step > goal:
            raise Error(
                f"the job was to go back to step {goal}, but the script resumes from the later {own.path}"
                f"{f', since {passed_over}' if passed_over else ''}. Have it resume from an earlier one."
            )
        if match is None or (match.state["place"] is not None and match.stored is not self._newest):
            self._take_new_index()
        elif match.stored is self._newest:
            self._newest = None
        session.replace_registry(match.stored if match else None)
        init_from = self._job.init_from if cursor.loop == 0 and own is None else None
        call = Call(session, self._loaders, settings, match.state if match else None, init_from)
        if match is not None:
            self._explain_resume(call, *match)
        elif own is not None and own.is_among_outputs:
            call.admit(f"the script resumes from {own.path}, and a framework's own resume is not exact")
        elif passed_over and self._job.furthest_step:
            call.admit(f"the restarted script trains from the start, since {passed_over}")
        if passed_over and session.group.is_main:
            session.log.warning("%s. So it is not loaded", passed_over)
        return call

    def _find_state(self, settings: Settings, own: OwnCheckpoint | None) -> tuple[_Match | None, str | None]:
        """Or else why an unfinished state or the last one is passed over. Collective.

        A script may skip the calls that it has finished, as in a k-fold. So states are matched by their settings.
        """
        session, unfinished, passed_over = self.session, None, None
        settings, own = session.group.decide(0, lambda: (settings, own))
        for index in list(self._unused):
            stored = self._newest if self._newest and self._newest.cursor.loop == index else session.calls.kept(index)
            if stored is None or stored.part is None:
                continue
            state: StoredCall = stored.part.state_of(Key(Kind.GUARD, "0"))
            has_other_size = stored.workers != session.group.size
            changes = session.group.decide(
                0, functools.partial(differences, state["settings"], settings, has_other_size)
            )
            if not changes and state["place"] is None:
                self._unused = self._unused[self._unused.index(index) + 1 :]
                return _Match(stored, state), None
            if not changes:
                unfinished = _Match(stored, state)
            elif stored is self._newest:
                passed_over = f"{stored.origin} is of another model or other arguments ({changes})"
                if state["place"] is not None and own is None and not self._job.furthest_step and not unfinished:
                    raise Error(
                        f"{passed_over}. Change them back to resume it. Or use another output folder, with "
                        "checkpoint.initFrom if you want to start from its weights."
                    )
        if unfinished is None:
            return None, passed_over
        self._unused.remove(unfinished.stored.cursor.loop)
        # Within a job, `own` is ahead by a few steps at most. Repeating those is exact, and its own resume is not.
        # After going back to an earlier step, `own` is among what the job has left behind.
        prefers_ours = self._job.furthest_step or self._job.from_step
        if own is not None and own.step > unfinished.state["step"] and not prefers_ours:
            return None, f"{unfinished.stored.origin} is older than {own.path}"
        return unfinished, None

    def _take_new_index(self) -> None:
        session, cursor = self.session, self.session.cursor
        if self._newest is not None:
            self._newest.release()
            self._newest = None
        if cursor.step > cursor.loop_start:
            session.calls.keep(cursor.loop)
            cursor.reach_loop(cursor.loop + 1)

    def _explain_resume(self, call: Call, stored: Stored, state: StoredCall) -> None:
        session = self.session
        if state["place"] is None:
            session.log.info("this training has been finished before, so %s takes its place", stored.origin)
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
