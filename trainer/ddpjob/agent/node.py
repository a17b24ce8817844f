"""The agent's main loop. Each round carries out the operator's directive, such as `run` or `kill`, and reports back.

The report is an `AgentState`: all that the operator knows about this node's workers, snapshots and storage.
"""

import asyncio
import contextlib
import dataclasses
import math
import socket
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal

from ddpjob.agent import metrics, output
from ddpjob.agent.attempt import Attempt
from ddpjob.agent.checking import Checker
from ddpjob.agent.client import RendezvousClient
from ddpjob.agent.listener import Caller, Listener
from ddpjob.agent.mirroring import Mirroring, mirroring_for
from ddpjob.agent.neighbours import Echo, Neighbours
from ddpjob.agent.spawn import launch
from ddpjob.agent.spawn.forker import Forker, Phase
from ddpjob.agent.visitors import Visitors
from ddpjob.agent.watch.volume import VolumeWatch
from ddpjob.agent.worker_service import WorkerService
from ddpjob.errors import Error
from ddpjob.files import leave_status, why_no_output_folder, within
from ddpjob.storage import pulse
from ddpjob.trackers.followers import FINISH_SECONDS
from ddpjob.wire.channel import Message
from ddpjob.wire.messages import Reported
from ddpjob.wire.protocol import STOPPED_EXIT_CODE, UNANSWERED_SECONDS, AgentConfig, AgentState, Directive

_OUTPUT_SECONDS = 60
# How long an agent whose job is over still tries to reach its bucket.
_LAST_FLUSH_SECONDS = 60
# What a pod's grace period leaves for the commit, after saveTimeoutSeconds.
_LAST_COMMIT_SECONDS = 30
_STATUS_SECONDS = 5
_TICK_SECONDS = 0.25
_STOPPING_TICK_SECONDS = 0.02
# After SIGTERM the operator normally directs the stop. This long without a word, the agent does it alone.
_OPERATOR_SECONDS = 2.0


class Agent:
    def __init__(
        self, config: AgentConfig, arguments: Sequence[str], address: str, scratch_dir: Path, problem: str | None
    ) -> None:
        self._config = config
        self._output_dir = Path(config.output_dir)
        self._arguments = arguments
        self._address = address
        self._scratch_dir = scratch_dir
        self._changed = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self._listener = Listener(self._hear, lambda problem: self._attempt.note_agent_error(problem))
        self._console = output.Console(config.names_speakers, config.workers_per_node > 1)
        self._volume = VolumeWatch(self._output_dir, self._wake_from_thread)
        self._setup_problem = problem = problem or self._volume.setup_problem
        self._silent_at = -math.inf
        # Without this, workers that wait for the volume cannot be told from ones that train.
        self._sees_progress = config.observes
        self._mirroring = Mirroring()
        try:
            self._mirroring = self._mirroring if problem else mirroring_for(config, scratch_dir, self._wake_from_thread)
        except Error as error:
            self._setup_problem = str(error)
        # The bucket must be brought up to date once the local commit has ended.
        self._owes_flush = False
        self._forker = self._new_forker()
        self._service = WorkerService(config, address, self._mirroring, self._volume, self._wake_from_thread)
        self._reserved_port = self._reserve_port()
        environment = launch.node_environment(config, self._listener.name, address)
        self._checker = Checker(config, environment, scratch_dir, self._reserve_port)
        self._echo = Echo(address)
        self._neighbours = Neighbours(self._wake_from_thread)
        self._attempt = self._new_attempt(0)
        self._visitors = Visitors(config, scratch_dir, lambda: self._attempt)
        self._wrapped_up = True
        self._earlier = metrics.Totals()
        self._switching = threading.Lock()
        self._leaving_since: float | None = None
        self._stops_alone = False

    def leave(self) -> None:
        if self._leaving_since is None:
            self._leaving_since = time.monotonic()
        self._changed.set()

    def readings(self) -> metrics.Readings:
        with self._switching:
            return metrics.Readings(self._attempt, self._earlier, self._service.last_checkpoint)

    async def run(self, token: Callable[[], str]) -> int:
        """Returns the exit code."""
        state = self._state(Directive("wait"))
        client = RendezvousClient(self._config, token, state, self._wake_from_thread)
        done_at = exit_at = None
        try:
            while True:
                directive = client.directive
                self._checker.follow(directive.check)
                self._follow(directive)
                if self._leaving_since is not None:
                    self._stop_alone_if_needed(self._leaving_since, directive, client.unreachable)
                self._attempt.advance()
                self._wrap_up()
                self._service.answer_hellos()
                if self._is_between_attempts and directive.action != "exit":
                    self._service.retry_commit()
                state = self._state(directive)
                stopping = directive.action in ("save", "stop")
                client.publish(state, progress_is_news=stopping and state.progress is not None)
                committer = self._service.committer
                if directive.action == "exit" and not state.busy and (not committer.busy or committer.is_stuck):
                    if exit_at is None:
                        exit_at = time.monotonic() + _LAST_FLUSH_SECONDS
                        self._leave_last_files(directive.final_status)
                    if not self._mirroring.is_busy() or time.monotonic() > exit_at:
                        return directive.exit_code
                elif not state.busy and state.leaving and not self._must_save_first(state):
                    done_at = done_at or time.monotonic()
                    heard = client.acknowledged == state or client.unreachable
                    if heard or time.monotonic() > done_at + _OPERATOR_SECONDS:
                        return STOPPED_EXIT_CODE
                self._changed.clear()
                timer = self._loop.call_later(_STOPPING_TICK_SECONDS if stopping else _TICK_SECONDS, self._changed.set)
                await self._changed.wait()
                timer.cancel()
        finally:
            client.allow(FINISH_SECONDS + _OUTPUT_SECONDS)
            self._service.recorder.end(wait_seconds=0 if self._service.silence else FINISH_SECONDS + 2)
            self._checker.stop()
            self._forker.close()
            output.finish(_OUTPUT_SECONDS)

    @property
    def _is_between_attempts(self) -> bool:
        return self._wrapped_up and not self._attempt.busy

    def _must_save_first(self, state: AgentState) -> bool:
        """For an agent that is leaving. Outside a cluster, nobody kills one that waits for ever."""
        waited = time.monotonic() - (self._leaving_since or 0)
        if state.checkpoint_problem and waited > self._config.save_timeout_seconds + _LAST_COMMIT_SECONDS:
            return False
        return state.committing or (state.unsaved_step is not None and state.outcome == "saved")

    def _follow(self, directive: Directive) -> None:
        if directive.attempt > self._attempt.number:
            self._attempt.kill()
            starts = directive.action == "run" and self._leaving_since is None
            if self._attempt.busy or not self._wrapped_up or (starts and not self._forker.ready):
                return
            if (
                starts
                and directive.assignment
                and not self._mirroring.may_start(directive.attempt, directive.assignment)
            ):
                return
            with self._switching:  # a scrape must count each attempt once
                self._earlier = self._earlier.plus([*self._attempt.formerly_joined, *self._attempt.joined.values()])
                self._attempt = self._new_attempt(directive.attempt)
            used, self._reserved_port = self._reserved_port, self._reserve_port()
            used.close()
            self._neighbours.watch(directive.assignment.neighbours if directive.assignment else ())
            if starts and directive.assignment is not None:
                self._wrapped_up = False
                if directive.assignment.node_rank:
                    self._service.recorder.end()
                self._console.begin_attempt(self._config, directive.attempt, directive.assignment.node_rank)
                self._attempt.start(directive.assignment, self._listener.name)
        elif directive.action in ("save", "stop"):
            self._attempt.stop(save=directive.action == "save")
        elif directive.action == "dump":
            self._attempt.dump_stacks(directive.hang_timeout_seconds)
        elif directive.action != "run":
            self._attempt.kill()
            if directive.action != "kill":  # the attempt is closed, and a lost pod's address may go to a stranger
                self._neighbours.watch(())

    def _stop_alone_if_needed(self, since: float, directive: Directive, unreachable: bool) -> None:
        waited = time.monotonic() - since
        self._stops_alone |= unreachable or (directive.action == "run" and waited > _OPERATOR_SECONDS)
        if self._stops_alone:
            self._attempt.stop(save=True)
        if (self._stops_alone and self._attempt.outcome) or waited > self._config.save_timeout_seconds:
            self._attempt.kill()

    def _wrap_up(self) -> None:
        """Once no worker can write any more, the newest snapshot goes to the volume."""
        attempt = self._attempt
        succeeded = attempt.outcome == "succeeded"
        if not self._wrapped_up and (succeeded or not attempt.busy):
            self._wrapped_up = True
            self._service.recorder.flush()
            self._service.forget_reads()
            self._mirroring.end_attempt(attempt.resumes)
            self._owes_flush = True
            if not succeeded or 0 in attempt.joined or self._service.shards.door is not None:
                self._service.committer.commit_newest(confirm=succeeded)
        if self._owes_flush and not self._service.committer.busy:
            self._owes_flush = False
            self._mirroring.flush()
        if self._forker.phase is Phase.DEAD and self._forker.problem is None and not attempt.busy:
            self._forker = self._new_forker()

    def _leave_last_files(self, final_status: str | None) -> None:
        def leave() -> None:
            if final_status is not None and not why_no_output_folder(self._output_dir):
                leave_status(self._output_dir, final_status)

        within(0 if self._volume.is_silent else _STATUS_SECONDS, leave)
        if self._config.output_uri is not None:
            self._service.recorder.end(wait_seconds=FINISH_SECONDS + 2)
            self._mirroring.flush()

    def _state(self, directive: Directive) -> AgentState:
        attempt = self._attempt
        committing = self._service.committer.busy  # read first, so that a finished commit's result is not missed
        committing = committing or self._owes_flush or self._mirroring.is_busy()
        silence, timeout = self._note_silence(), directive.hang_timeout_seconds
        stalled, is_set_up = attempt.stalled(timeout), self._volume.is_ready and self._setup_problem is None
        # A restart does not cure a wait for the volume, so the hang rule counts from the volume's return.
        is_excused = time.monotonic() < self._silent_at + timeout
        is_debugged = self._visitors.breakpoints.was_in_use_within(timeout)
        stalled = not is_debugged and stalled and not is_excused
        return AgentState(
            address=self._address,
            port=self._reserved_port.getsockname()[1],
            ready=self._forker.ready and is_set_up and self._mirroring.is_ready(),
            leaving=self._leaving_since is not None,
            attempt=attempt.number,
            busy=attempt.busy,
            outcome=attempt.outcome,
            failure=attempt.failure,
            finished_rank=attempt.finished_rank,
            uses_library=attempt.resumes,
            can_pause=attempt.can_pause,
            stalled=stalled,
            has_frozen_worker=bool(stalled) and attempt.has_frozen_worker,
            looks_stalled=not is_debugged and attempt.looks_stalled(timeout) and not is_excused,
            stall=attempt.stall,
            protection=attempt.protection,
            progress=attempt.progress,
            committing=committing,
            checkpoint=self._service.last_checkpoint,
            checkpoint_problem=silence or self._service.volume.problem or self._mirroring.problem(),
            has_shards=self._service.shards.door is not None,
            volume=self._effect_of_silence() if silence else "answers",
            unsaved_step=self._service.unsaved_step if self._is_between_attempts else None,
            setup_problem=(
                self._setup_problem
                or self._volume.setup_problem
                or self._mirroring.setup_problem()
                or self._forker.problem
            ),
            echo_port=self._echo.port,
            closed=self._neighbours.that_are("closed"),
            unanswered=self._unanswered(),
            check_port=self._checker.port,
            check=self._checker.result,
            breakpoints=self._visitors.breakpoints.by_rank,
            cut_off=attempt.cut_off,
        )

    def _unanswered(self) -> tuple[int, ...]:
        """While steps are made, the neighbour's workers are alive, whatever holds its agent up."""
        ranks = self._neighbours.that_are("unanswered")
        return () if not ranks or self._attempt.has_moved_within(UNANSWERED_SECONDS) else ranks

    def _note_silence(self) -> str | None:
        self._sees_progress |= bool(self._attempt.joined)
        if (silence := self._service.silence) is not None:
            self._silent_at = time.monotonic()
        return silence

    def _effect_of_silence(self) -> Literal["silent", "blocks"]:
        attempt, committer = self._attempt, self._service.committer
        trains = attempt.has_moved_within(pulse.SILENCE_SECONDS) or not self._sees_progress
        goes_on = (attempt.busy and attempt.outcome is None and trains) or (committer.busy and not committer.is_stuck)
        return "silent" if goes_on else "blocks"

    def _hear(self, caller: Caller, message: Message) -> None:
        self._service.hear(self._attempt, caller, message)
        self._visitors.hear(caller, message)
        if not isinstance(message, Reported):  # they are no news, and the next tick picks them up
            self._changed.set()

    def _new_attempt(self, number: int) -> Attempt:
        return Attempt(number, self._config, self._arguments, self._forker, self._scratch_dir)

    def _new_forker(self) -> Forker:
        environment = launch.node_environment(self._config, self._listener.name, self._address)
        # Where the folders are not ready, the job fails for that reason, and pip would only add another.
        config = dataclasses.replace(self._config, requirements=None) if self._setup_problem else self._config
        return Forker(config, environment, self._scratch_dir, self._console, self._changed.set)

    def _reserve_port(self) -> socket.socket:
        reservation = socket.socket(socket.AF_INET6 if ":" in self._address else socket.AF_INET)
        reservation.bind(("", 0))
        return reservation

    def _wake_from_thread(self) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has ended
            self._loop.call_soon_threadsafe(self._changed.set)
