"""One attempt on one node. An attempt is one start of all the job's workers, and a restart is a new attempt.

`Attempt` starts this node's processes, records how they fail, stops or kills them, and knows when none is left.
"""

import dataclasses
import enum
import os
import shutil
import signal
import time
from collections.abc import Sequence
from pathlib import Path

from ddpjob.agent.output import say
from ddpjob.agent.spawn import accelerate_launch, launch, processes
from ddpjob.agent.spawn.forker import Child, Forker, Phase
from ddpjob.agent.spawn.orders import Address, Fork
from ddpjob.agent.watch import blame, hang, nccl_traces, stall
from ddpjob.agent.watch.rescue import Rescue
from ddpjob.agent.watch.worker import JoinedWorker, progress_of, protection_of
from ddpjob.linux import cgroup
from ddpjob.wire.messages import Failing
from ddpjob.wire.protocol import BLAME_SECONDS, AgentConfig, Assignment, Failure, Outcome, Progress, Protection

# How long the worker that failed may take over its `atexit` handlers.
_EXIT_SECONDS = 5.0
_KILL_SECONDS = 30.0


class _Stage(enum.Enum):
    UNSTARTED = enum.auto()
    RUNNING = enum.auto()
    KILLING = enum.auto()
    OVER = enum.auto()


class _Stop(enum.Enum):
    """How a planned stop has reached the workers."""

    PAUSED = enum.auto()
    TERMINATED = enum.auto()


class Attempt:
    def __init__(
        self, number: int, config: AgentConfig, arguments: Sequence[str], forker: Forker, scratch_dir: Path
    ) -> None:
        self.number = number
        self.workers: dict[int, Child] = {}
        self.joined: dict[int, JoinedWorker] = {}
        # Of a command's earlier programs.
        self.formerly_joined: list[JoinedWorker] = []
        self.stall: Failure | None = None
        self.rescue = Rescue()
        self._stacks = Path(config.output_dir, "stacks", f"attempt-{number}")
        self._stage = _Stage.UNSTARTED
        self._stop: _Stop | None = None
        self._started_at = time.monotonic()
        self._config = config
        self._arguments = [config.target, *arguments]
        self._forker = forker
        self.scratch_dir = scratch_dir
        self._log_dir = scratch_dir / f"attempt-{number}"
        self._torchrun: Child | None = None
        self._size = 1 if config.entry == "command" else config.workers_per_node
        self._failures: dict[int | None, Failure] = {}
        # From ranks under a command, which may yet handle their failure itself.
        self._explanations: list[Failure] = []
        self._cut_off: set[int] = set()
        self._oom_kills = cgroup.oom_kills()
        self._watch = hang.HangWatch()
        # Set while all workers are stuck inside a step.
        self._stuck_seconds: int | None = None
        self._judged: set[Child] = set()
        self._killing_since = 0.0
        self._spared: tuple[Child, float] | None = None

    def start(self, assignment: Assignment, socket_name: str) -> None:
        self._stage = _Stage.RUNNING
        environment = launch.attempt_environment(self._config, self.number, assignment)
        environment |= accelerate_launch.environment(self._config, self._arguments, len(assignment.addresses))
        if self._config.gpus_per_node:
            environment |= nccl_traces.environment(self.scratch_dir)
        if self._config.entry == "command":
            speaker = f"{'rank' if self._config.workers_per_node == 1 else 'node'} {assignment.node_rank}"
            command = self._forker.fork(Fork("exec", "command", self._arguments, environment), speaker)
            self.workers[assignment.node_rank] = command
            return
        if not self._config.uses_torchrun:
            self.start_worker(environment)
            return
        arguments = launch.torchrun_arguments(self._config, assignment, socket_name, self._log_dir)
        master = Address(assignment.addresses[0], assignment.master_port) if assignment.node_rank else None
        self._torchrun = self._forker.fork(
            Fork("torchrun", "ddpjob-torchrun", arguments, environment, master), "torchrun"
        )

    def welcome(self, worker: JoinedWorker) -> None:
        if (earlier := self.joined.pop(worker.rank, None)) is not None:
            os.close(earlier.stack_file)
            self.formerly_joined.append(earlier)
        self.joined[worker.rank] = worker

    def start_worker(self, environment: dict[str, str]) -> None:
        if self._stage is not _Stage.RUNNING:
            return
        rank, arguments = int(environment["RANK"]), [self._config.entry, *self._arguments]
        if not self._config.warm_start:
            arguments = [*processes.python_command("ddpjob.agent.spawn.script"), *arguments]
        request = Fork("script" if self._config.warm_start else "exec", f"ddpjob-rank{rank}", arguments, environment)
        self.workers[rank] = self._forker.fork(request, f"rank {rank}")

    def note_paused(self) -> None:
        self._stop = self._stop or _Stop.PAUSED

    def note_failing(self, report: Failing) -> bool:
        """A worker says why it is about to exit. True if it should not print that, since it only follows a peer."""
        rank, text = report.rank, report.message
        if not text and rank in self.workers:
            text = self._last_words(self.workers[rank])
        failure = blame.failure_of(rank, report.code, text, report.time, report.exception, report.fatal)
        if report.exception is not None:
            unseen = 0 if self._config.observes else None
            failure = dataclasses.replace(failure, step=self.joined[rank].step if rank in self.joined else unseen)
        if self._config.entry == "command":
            self._explanations = [blame.first_of([*self._explanations, failure]) or failure]
        elif rank in self.workers:
            self._record(failure)
            self.rescue.is_under_way()  # now, since this worker may be the one to ask
            if failure.collateral and report.exception is not None and rank not in self._cut_off:
                self._cut_off.add(rank)
                self.workers[rank].stderr.keep_unseen(report.message)
                if self._config.token_file is not None:  # a pod's log has no other word of the attempt's end
                    say(f"rank {rank} has lost its connection to a peer. `ddpjob describe` names the first cause")
        return rank in self._cut_off

    def note_agent_error(self, problem: str) -> None:
        if self._stage is _Stage.RUNNING:
            self._record(blame.agent_error(problem, time.time()))

    @property
    def busy(self) -> bool:
        """Processes of this attempt may exist."""
        return self._stage in (_Stage.RUNNING, _Stage.KILLING)

    @property
    def resumes(self) -> bool:
        return any(worker.capabilities.resumes for worker in self.joined.values())

    @property
    def failure(self) -> Failure | None:
        return blame.first_of(self._failures.values())

    @property
    def finished_rank(self) -> int | None:
        finished = [rank for rank, worker in self.workers.items() if worker.exit_code == 0]
        return min(finished, key=lambda rank: self.workers[rank].ended_at, default=None)

    @property
    def can_pause(self) -> bool:
        return any(worker.can_pause for worker in self.connected().values())

    @property
    def outcome(self) -> Outcome | None:
        codes = [worker.exit_code for worker in self.workers.values()]
        if self._stop is _Stop.TERMINATED:  # exit code 0 then means "saved", not "done"
            # A shell ends at once, while the program that it started may still be saving.
            groups = [worker.pid for worker in self.workers.values() if self._config.entry == "command" and worker.pid]
            return None if None in codes or any(map(processes.group_exists, groups)) else "stopped"
        if self._stop is _Stop.PAUSED:
            return "saved"
        if self._failures:
            return "failed"
        if codes == [0] * self._size:
            return "succeeded"
        return None if self._stage is _Stage.RUNNING else "stopped"

    @property
    def progress(self) -> Progress | None:
        return progress_of(self.joined.copy().values(), self.formerly_joined, self._started_at)

    @property
    def protection(self) -> Protection | None:
        return protection_of(self.joined.values())

    @property
    def cut_off(self) -> tuple[int, ...]:
        """The ranks whose tracebacks were left out, since they only tell of a broken connection."""
        return tuple(sorted(self._cut_off))

    def connected(self) -> dict[int, JoinedWorker]:
        """A command may go on after its training program has ended."""
        return {rank: worker for rank, worker in self.joined.items() if worker.left_at is None}

    def pids(self) -> dict[int, int]:
        """By rank, also of workers that have exited. Under a launcher, of the process that trains."""
        started = {rank: worker.pid for rank, worker in self.workers.items() if worker.pid is not None}
        joined = {rank: worker.pid for rank, worker in self.connected().items()}
        return joined if joined and self._config.entry == "command" else started | joined

    def has_moved_within(self, seconds: float) -> bool:
        """A worker has made progress. Time that a save or a `busy` block was granted does not count."""
        since = time.monotonic_ns() - seconds * 1e9
        return any(worker.counters.last_progress > since for worker in self.connected().values())

    def stalled(self, timeout: int) -> bool | None:
        if self._has_just_finished(timeout, resumes=True):
            return False
        if self.outcome is not None:
            return None
        resuming = [worker for worker in self.connected().values() if worker.capabilities.resumes]
        return self._watch.stalled(self._live_pids().values(), resuming, timeout)

    @property
    def has_frozen_worker(self) -> bool:
        """As the last call of `stalled` has found."""
        return self._watch.has_frozen_worker

    def looks_stalled(self, timeout: int) -> bool | None:
        """Workers are stuck in a step, or are only watched and make none. Stores their stacks, and sets `stall`."""
        workers = self.connected().values()
        is_idle = None if self.resumes or self.outcome else hang.are_idle(workers, timeout)
        if self._has_just_finished(timeout, resumes=False):
            is_idle = False
        was_stuck = self._stuck_seconds is not None
        is_open = not is_idle and self.outcome is None
        self._stuck_seconds = stall.seconds_stuck(workers, self._config.workers_per_node, timeout) if is_open else None
        is_stuck = self._stuck_seconds is not None
        if is_stuck != was_stuck or not (is_idle or is_stuck):
            self.stall = None
        if (is_idle or is_stuck) and self.stall is None and self._stage is _Stage.RUNNING:
            found = self._diagnose(timeout, lives_on=True)
            self.stall = dataclasses.replace(found, reason=stall.REASON) if found and is_stuck else found
        return is_stuck or is_idle

    def stop(self, save: bool) -> None:
        """The planned stop. One rank that pauses between two steps holds all others back."""
        if self._stage is not _Stage.RUNNING or self._stop or self.outcome is not None:
            return
        if self.can_pause:
            if save:
                self.joined[min(self.connected())].counters.pause_wanted = 1
        elif sum(worker.pid is not None for worker in self.workers.values()) < self._size:
            self.kill()
        else:
            self._stop = _Stop.TERMINATED
            for worker in self.workers.values():
                if worker.alive and worker.pid is not None:
                    # A command may be a shell, which passes no signal on. A worker's group holds its loader processes.
                    processes.send_signal(
                        -worker.pid if self._config.entry == "command" else worker.pid, signal.SIGTERM
                    )

    def dump_stacks(self, timeout: int) -> None:
        if self.outcome is None and (found := self._diagnose(timeout, lives_on=False)):
            self._failures[found.rank] = found

    def kill(self) -> None:
        if self._stage is not _Stage.RUNNING or (self._stop is None and self.rescue.is_under_way()):
            return
        self._stage, self._killing_since = _Stage.KILLING, time.monotonic()
        cause = self.failure
        failing = self.workers.get(cause.rank) if cause and cause.rank is not None and cause.exit_code else None
        if failing is not None and failing.pid is not None and failing.alive and cause and not cause.collateral:
            self._spared = failing, time.monotonic() + _EXIT_SECONDS
            self._forker.kill(spare=[failing.pid])
        else:
            self._forker.kill()

    def advance(self) -> None:
        if not self.busy:
            return
        self._collect_exits()
        for worker in self.joined.values():
            worker.pace.sample()
        cause = self.failure
        # After a hang the operator says when: other nodes may still be taking their stacks.
        acts = cause is not None and cause.reason != "Hung" and self._stop is not _Stop.TERMINATED
        if cause and acts and (not cause.collateral or time.time() > cause.time + BLAME_SECONDS):
            self.kill()
        if self._spared and (not self._spared[0].alive or time.monotonic() > self._spared[1]):
            self._spared = None
            self._forker.kill()
        if self._stage is not _Stage.KILLING:
            return
        if time.monotonic() > self._killing_since + _KILL_SECONDS:
            self._forker.close()
        if self._forker.phase in (Phase.CLEAR, Phase.DEAD):
            self._release()

    def _diagnose(self, timeout: int, lives_on: bool) -> Failure | None:
        seconds = self._stuck_seconds or timeout
        return hang.diagnose(self._live_pids(), self.connected(), seconds, self._stacks, self.scratch_dir, lives_on)

    def _collect_exits(self) -> None:
        if self._forker.phase is Phase.DEAD and self._stage is _Stage.RUNNING:
            now = time.time()
            self._record(
                blame.out_of_memory(None, now) if self._ran_out_of_memory() else blame.warm_process_killed(now)
            )
        children: dict[int | None, Child | None] = {None: self._torchrun}
        children.update(self.workers.items())
        for rank, child in children.items():
            if child is None or not child.exit_code or child.killed or child in self._judged:
                continue
            self._judged.add(child)
            self._record(self._failure_of(rank, child, child.exit_code))

    def _failure_of(self, rank: int | None, child: Child, code: int) -> Failure:
        is_command, launcher = self._config.entry == "command", "torchrun"
        if is_command and self._config.workers_per_node > 1:  # its RANK counts nodes, and its workers' do not
            rank, launcher = None, f"the command on node {rank}"
        # A shell between us and the victim hides the signal.
        if self._ran_out_of_memory() and (code == -signal.SIGKILL or is_command):
            return blame.out_of_memory(rank, child.ended_at)
        if self._explanations and code > 0:
            return dataclasses.replace(self._explanations[0], exit_code=code)
        return blame.failure_of(rank, code, self._last_words(child), child.ended_at, launcher=launcher)

    def _has_just_finished(self, timeout: int, resumes: bool) -> bool:
        """Finishing is progress too: ranks that had long been waiting for this one need a moment to say so."""
        left = (each.left_at for each in self.joined.values() if each.capabilities.resumes == resumes)
        return any(moment and time.monotonic() < moment + timeout for moment in left)

    def _record(self, failure: Failure) -> None:
        if self._stop is not _Stop.TERMINATED and not any(known.reason == "Hung" for known in self._failures.values()):
            self._failures.setdefault(failure.rank, failure)

    def _ran_out_of_memory(self) -> bool:
        return cgroup.oom_kills() > self._oom_kills

    def _live_pids(self) -> dict[int, int]:
        joined = {rank: worker.pid for rank, worker in self.connected().items()}
        if self._config.entry == "command" and joined:
            return joined
        return {rank: worker.pid for rank, worker in self.workers.items() if worker.alive and worker.pid is not None}

    def _release(self) -> None:
        self._stage = _Stage.OVER
        self.rescue.close()
        for worker in self.workers.values():
            worker.stdout.drain(0.5)
            worker.stderr.drain(0.5)
        for joined in self.joined.values():
            os.close(joined.stack_file)
        shutil.rmtree(self._log_dir, ignore_errors=True)

    @staticmethod
    def _last_words(child: Child) -> str:
        if child.exit_code != -signal.SIGKILL:
            child.stderr.drain(0.05)
        return child.stderr.tail
