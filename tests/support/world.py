"""Pods and agents as plain values around the real lifecycle, so that any order of events can be played."""

import dataclasses
from datetime import datetime, timedelta, timezone

from ddpjob.wire.protocol import AgentState, CheckResult, Directive, Failure, Progress
from ddpjob_operator.lifecycle.decide import decide
from ddpjob_operator.lifecycle.situation import Cause, Job, Node
from ddpjob_operator.spec.manifest import parse_spec
from ddpjob_operator.spec.status import JobStatus


class Pod:
    def __init__(self, name, index, now):
        self.name, self.index = name, index
        self.node = Node(name, machine=f"machine-{index}")
        self.state = None
        self.cut_off = False
        # Its agent is dead, and Kubernetes has not said so yet.
        self.is_dead = False
        self.ignores_kills = False
        # What the operator has heard, and when.
        self.heard, self.heard_at = None, now

    def set(self, **fields):
        self.state = dataclasses.replace(self.state, **fields)

    def mark(self, **fields):
        self.node = dataclasses.replace(self.node, **fields)

    @property
    def works(self):
        is_alive = not (self.node.ended or self.is_dead)
        return self.state is not None and self.state.busy and self.state.outcome is None and is_alive


class World:
    def __init__(self, library=True, **spec):
        self.job = Job("job", "uid", 1, parse_spec({"script": "train.py", "nodes": 2, **spec}))
        self.status, self.library = JobStatus(), library
        self.now = datetime(2026, 1, 1, tzinfo=timezone.utc)
        self.pods, self.names_used, self.directives, self.events = {}, [], {}, []
        self.can_start = lambda pod: True
        # Set, it makes the agents able to check. It gets a pod and its group, and returns what differs from a pass.
        self.finds = None
        self.machine_for = lambda index: f"machine-{index}"
        self.names_seen, self.step = set(), 0

    def pod(self, index):
        return self.pods[self.status.pods[index].name]

    def spare(self):
        return self.pods[self.status.spares[0].pod]

    def members(self):
        return [member.pod for member in self.status.current_attempt.members]

    def said(self, reason):
        return [event.message for event in self.events if event.reason == reason]

    def edit(self, **fields):
        self.job = dataclasses.replace(self.job, spec=self.job.spec.model_copy(update=fields))

    def reconcile(self, write_fails=False):
        nodes = {
            name: dataclasses.replace(
                pod.node,
                agent=pod.heard,
                silent_seconds=(self.now - pod.heard_at).total_seconds(),
                hung_up=pod.is_dead or pod.cut_off,
            )
            for name, pod in self.pods.items()
        }
        decision = decide(self.job, self.status, nodes, self.now)
        if write_fails:
            return
        self.status = JobStatus.model_validate(decision.status.as_json())
        self.names_seen |= nodes.keys()
        self.directives = decision.directives
        self.events += decision.events
        for index, name in decision.create.items():
            # A pod that vanished before any operator saw it may be created again. It was in no attempt.
            assert name not in self.pods and name not in self.names_seen
            self.names_used.append(name)
            self.pods[name] = Pod(name, index, self.now)
            self.pods[name].mark(machine=self.machine_for(index))
        for name in decision.delete:
            self.pods[name].mark(deleted=True)

    def restart_operator(self):
        self.directives = {}
        for pod in self.pods.values():
            pod.heard, pod.heard_at = None, self.now

    def sync(self, pod):
        """One call of the pod's agent, and what it then does."""
        if pod.cut_off or pod.is_dead or pod.name not in self.pods:
            return
        if pod.node.deleted and (
            pod.state is None or pod.node.ended or (pod.heard and pod.heard.leaving and not pod.heard.busy)
        ):
            del self.pods[pod.name]
        elif pod.state is None and self.can_start(pod):
            pod.state = AgentState(f"10.0.0.{len(self.names_used)}", 1000, ready=True, check_port=self.finds and 2000)
        elif pod.state is not None and not pod.node.ended:
            pod.set(leaving=pod.state.leaving or pod.node.deleted)
            pod.heard, pod.heard_at = pod.state, self.now
            self._follow(pod, self.directives.get(pod.name))

    def _follow(self, pod, directive: Directive | None):
        if directive is None:
            return
        if directive.check is not None:
            self._check(pod, directive.check)
        if directive.attempt > pod.state.attempt:
            starts = directive.action == "run" and not pod.state.leaving
            fresh = AgentState(
                pod.state.address, pod.state.port + 1, True, pod.state.leaving, directive.attempt, starts
            )
            fresh = dataclasses.replace(fresh, check_port=pod.state.check_port)
            pod.state = dataclasses.replace(
                fresh, uses_library=self.library and starts, outcome=None if starts else "stopped"
            )
        elif directive.action in ("kill", "wait", "exit"):
            pod.set(busy=pod.state.busy and pod.ignores_kills)
            if directive.action == "exit":
                pod.mark(ended=True)
        elif directive.action in ("save", "stop") and pod.works:
            if not pod.state.can_pause:
                pod.set(outcome="stopped")
            elif directive.action == "save":
                pod.set(outcome="saved")
        elif directive.action == "dump" and pod.works:
            self.crash(pod, reason="Hung", collateral=pod.index != 1)

    def _check(self, pod, check):
        assert pod.state.check_port and not pod.works
        if pod.state.check is None or pod.state.check.number != check.number:
            names = next((group.pods for group in self.status.check_groups or () if pod.name in group.pods), [])
            passed = {"product_seconds": 0.01, "all_reduce_seconds": 0.1 if check.size > 1 else None}
            found = self.finds(pod, [self.pods[name] for name in names if name in self.pods])
            pod.set(check=None if found is None else CheckResult(check.number, **passed | found))

    def settle(self, seconds=0):
        for _ in range(int(seconds) + 1):
            for _ in range(8):
                self.reconcile()
                for pod in list(self.pods.values()):
                    self.sync(pod)
            self.now += timedelta(seconds=1 if seconds else 0)
        return self.status

    def train(self):
        self.step += 1
        for pod in self.pods.values():
            if pod.works and self.library:
                pod.set(progress=Progress(self.step, 0, self.step), can_pause=True, stalled=False)

    def crash(self, pod, reason="WorkerCrashed", earlier=0, **details):
        failure = {"message": f"error on {pod.index}", "rank": pod.index, "exit_code": 1, **details}
        pod.set(outcome="failed", failure=Failure(reason, "a summary", time=self.now.timestamp() - earlier, **failure))

    def set_policy(self, **fields):
        self.edit(failure_policy=self.job.spec.failure_policy.model_copy(update=fields))

    def skip(self, seconds):
        """Time passes, and every agent is heard."""
        self.now += timedelta(seconds=seconds)
        for pod in list(self.pods.values()):
            self.sync(pod)
        return self.settle()

    def end(self, pod, reason):
        pod.mark(ended=True, cause=Cause(reason, "it ended"))

    def finish(self):
        for pod in self.pods.values():
            if pod.works:
                pod.set(outcome="succeeded")
