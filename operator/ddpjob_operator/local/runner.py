"""Runs one job on this machine, with the lifecycle and the rendezvous that the cluster uses."""

import asyncio
import collections
import contextlib
import json
import socket
import sys
import threading
import uuid
from collections.abc import Callable, Sequence
from datetime import datetime, timezone
from pathlib import Path
from typing import IO

from ddpjob.files import STATUS_FILE
from ddpjob.uris import is_uri
from ddpjob_operator.errors import Error
from ddpjob_operator.lifecycle import roster
from ddpjob_operator.lifecycle.decide import Decision, decide
from ddpjob_operator.lifecycle.situation import QUIET_SECONDS, Event, Job, Node
from ddpjob_operator.local import claims, machine, presence
from ddpjob_operator.local.agents import Agents, ReadOutput
from ddpjob_operator.local.environment import environment_for
from ddpjob_operator.local.latest_file import LatestFile
from ddpjob_operator.rendezvous.agent_config import agent_config
from ddpjob_operator.rendezvous.hub import Caller, Hub
from ddpjob_operator.spec.job import JobSpec, Scheduling
from ddpjob_operator.spec.kubernetes import Object
from ddpjob_operator.spec.manifest import parse_spec
from ddpjob_operator.spec.status import JobStatus

# On a cluster a pod's cause can be mended while the job waits. Here the user would rather hear of it.
_FAILED_STARTS = 3
_LAST_STATUS_SECONDS = 3
# Whoever has read of an event usually finds it in status.json too.
_USUAL_SECONDS = 0.2
_EVENTS_KEPT = 100


class LocalJob:
    def __init__(
        self,
        manifest: Object,
        output: claims.Output,
        lock: IO[bytes],
        metrics_host: str,
        metrics_ports: Sequence[int],
        on_event: Callable[[Event], None],
        read_output: ReadOutput | None,
        folder: Path,
    ) -> None:
        """`lock` is the claim on `output`, which is this job's from here on.

        Without `read_output`, the workers write to this process's own output. They run in `folder`.
        """
        identity = {"uid": str(uuid.uuid4()), "creationTimestamp": datetime.now(timezone.utc).isoformat()}
        self.status = JobStatus(output_path=output.name)
        self.folder = folder
        # Set while it runs.
        self.sockets = Path()
        self._use({**manifest, "metadata": {**manifest["metadata"], **identity, "generation": 1}})
        self._names_speakers = read_output is not None
        self._output, self._lock = output, lock
        self._status_file = LatestFile(output.folder / STATUS_FILE)
        self._record_file = LatestFile(output.folder / presence.RECORD_FILE, mode=0o600)
        self._events: collections.deque[presence.PastEvent] = collections.deque(maxlen=_EVENTS_KEPT)
        self._metrics_host = metrics_host
        self._metrics_ports = metrics_ports
        self._on_event = on_event
        self._environment = environment_for(self.spec)
        self._gpus = machine.visible_gpus() if self.spec.gpus_per_node else []
        self.is_ending = False
        self._changing = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._changed = asyncio.Event()
        self._hub = Hub(lambda _: self._changed.set())
        self._agents = Agents(folder, self._changed.set, read_output)

    @property
    def spec(self) -> JobSpec:
        return self._job.spec

    @property
    def holds_output(self) -> bool:
        return not self._lock.closed

    def change(self, fields: Object) -> None:
        """As an edit of the spec on a cluster. Any thread may call it. Raises Error."""
        with self._changing:
            if self.is_ending and fields != {"suspend": True}:
                raise Error("the job is stopping for good. Start it again once it has")
            metadata, spec = self.manifest["metadata"], self.manifest["spec"] | fields
            if "nodes" in fields:
                machine.check(parse_spec(spec), self.folder)
            self._use({**self.manifest, "spec": spec, "metadata": metadata | {"generation": self._job.generation + 1}})
        if self._loop is not None:
            with contextlib.suppress(RuntimeError):  # it has just finished
                self._loop.call_soon_threadsafe(self._note_change)

    def end(self) -> None:
        """A planned stop, after which `run` returns. Any thread may call it."""
        self.is_ending = True
        if not self.status.is_final:
            self.change({"suspend": True})

    async def run(self) -> JobStatus:
        """Returns when the job has succeeded, failed or been ended, and no agent is left."""
        self._loop = asyncio.get_running_loop()
        try:
            async with presence.announce(self._output.folder, self._obey) as self.sockets:
                while not (await self._run_until_suspended()).is_final:
                    self._lock.close()  # a notebook's cell that is run again resumes the folder with a new job
                    while self.spec.suspend and not self.is_ending:
                        self._changed.clear()
                        await self._changed.wait()
                    if self.is_ending:
                        break
                    self._lock = claims.claim_output(self._output)
        finally:
            self._lock.close()
        return self.status

    def _use(self, manifest: Object) -> None:
        metadata = manifest["metadata"]
        spec = parse_spec(manifest["spec"]).model_copy(update={"scheduling": Scheduling()})  # there is no queue
        self.manifest, self._job = manifest, Job(metadata["name"], metadata["uid"], metadata["generation"], spec)

    def _obey(self, order: presence.Order) -> None:
        self.end() if order.end else self.change(order.change)

    def _note_change(self) -> None:
        self._write_record()
        self._changed.set()

    def _write_record(self, wait_seconds: float = 0.0) -> None:
        if self.holds_output:
            places = {"folder": str(self.folder), "python": sys.executable, "sockets": str(self.sockets)}
            record = presence.RunRecord(
                job=self.manifest, events=list(self._events), output=str(self._output.folder), **places
            )
            self._record_file.write(json.dumps(record.model_dump(), default=datetime.isoformat), wait_seconds)

    async def _run_until_suspended(self) -> JobStatus:
        self._write_record(_USUAL_SECONDS)
        clock = asyncio.create_task(self._hub.keep_time())
        try:
            with socket.create_server(("127.0.0.1", 0)) as listener:
                await self._run_to_rest(listener)
        finally:
            clock.cancel()
            await self._agents.kill_all()
            self._status_file.wait(_LAST_STATUS_SECONDS)
            self._record_file.wait(_USUAL_SECONDS)
        if self.status.phase != "Failed":  # or they may hold what the bucket has not taken
            self._output.remove_node_folders()
        return self.status

    async def _run_to_rest(self, listener: socket.socket) -> None:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        await self._reconcile(url)
        # Only now, so that the agents start while aiohttp is imported.
        from ddpjob_operator.rendezvous import server

        async with server.serve(self._hub, self._authenticate, listener):
            while not self._is_at_rest or self._agents.any_running:
                self._changed.clear()
                decision = await self._reconcile(url)
                if decision.again_in_seconds is not None:
                    with contextlib.suppress(asyncio.TimeoutError):
                        await asyncio.wait_for(self._changed.wait(), decision.again_in_seconds)
                else:
                    await asyncio.sleep(0)

    @property
    def _is_at_rest(self) -> bool:
        is_current = self.status.observed_generation == self._job.generation
        return self.status.is_final or (self.status.phase == "Suspended" and is_current)

    async def _authenticate(self, token: str, _address: str) -> Caller | None:
        name = self._agents.name_for(token)
        return None if name is None else Caller(self._job.uid, name)

    async def _reconcile(self, url: str) -> Decision:
        nodes = {node.name: self._hub.with_agent(self._job.uid, node) for node in self._agents.observe()}
        decision = decide(self._job, self.status, nodes, datetime.now(timezone.utc))
        if decision.status != self.status:
            self.status = decision.status
            self._status_file.write(self.status.as_text(), _USUAL_SECONDS)
        if any(record.failed_starts >= _FAILED_STARTS for record in self.status.pods):
            raise Error(f"the agent does not start: {self.status.message}")
        for event in decision.events:
            self._on_event(event)
            told = {"reason": event.reason, "message": event.message, "warning": event.warning}
            self._events.append(presence.PastEvent.model_validate({"time": datetime.now(timezone.utc), **told}))
        if decision.events:
            self._write_record()
        self._hub.announce(self._job.uid, decision.directives, set(nodes))
        for name in decision.delete:
            self._delete(nodes[name])
        for node in nodes.values():
            if node.deleted and not node.ended and roster.is_silent(node):  # as at the end of a pod's grace period
                self._agents.delete(node.name, at_once=True)
        for index, name in decision.create.items():
            await self._start(index, name, url)
        return decision

    def _delete(self, node: Node) -> None:
        self._agents.delete(node.name, at_once=node.silent_seconds > QUIET_SECONDS)
        self._changed.set()

    async def _start(self, index: int, name: str, url: str) -> None:
        spec = self._job.spec
        source = spec.checkpoint.init_from
        init_from = source if source is None or is_uri(source) else str(self.folder / source)
        port = self._metrics_ports[index] if index < len(self._metrics_ports) else 0
        config = agent_config(
            self._job,
            url,
            str(self._output.folder_for_new_node(index)),
            init_from,
            output_uri=self._output.uri,
            has_run=self.status.attempt > 0,
            metrics_host=self._metrics_host,
            metrics_port=port,
            names_speakers=self._names_speakers,
            visitors_socket=str(presence.agent_socket(self.sockets, name)),
        )
        own_gpus = self._gpus[index * spec.gpus_per_node : (index + 1) * spec.gpus_per_node]
        # As in a pod, a node sees only its own GPUs.
        environment = {**self._environment, "CUDA_VISIBLE_DEVICES": ",".join(own_gpus)}
        if len(set(self._gpus)) < len(self._gpus):  # NCCL lets ranks share a GPU only if their hosts seem to differ
            environment["NCCL_HOSTID"] = name
        await self._agents.start(name, index, config, spec.program[1:], environment)
