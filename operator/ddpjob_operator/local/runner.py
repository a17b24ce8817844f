"""Runs one job on this machine, with the lifecycle and the rendezvous that the cluster uses."""

import asyncio
import contextlib
import dataclasses
import socket
import uuid
from collections.abc import Callable, Sequence
from datetime import datetime, timezone
from pathlib import Path

from ddpjob.uris import is_uri
from ddpjob_operator.errors import Error
from ddpjob_operator.lifecycle import roster
from ddpjob_operator.lifecycle.decide import Decision, decide
from ddpjob_operator.lifecycle.situation import QUIET_SECONDS, Event, Job, Node
from ddpjob_operator.local import claims, machine
from ddpjob_operator.local.agents import Agents, ReadOutput
from ddpjob_operator.local.environment import environment_for
from ddpjob_operator.local.status_file import StatusFile
from ddpjob_operator.rendezvous.agent_config import agent_config
from ddpjob_operator.rendezvous.hub import Caller, Hub
from ddpjob_operator.spec.job import JobSpec, Scheduling
from ddpjob_operator.spec.status import JobStatus

# On a cluster a pod's cause can be mended while the job waits. Here the user would rather hear of it.
_FAILED_STARTS = 3
_LAST_STATUS_SECONDS = 3


class LocalJob:
    def __init__(
        self,
        name: str,
        spec: JobSpec,
        output: claims.Output,
        metrics_host: str,
        metrics_ports: Sequence[int],
        on_event: Callable[[Event], None],
        read_output: ReadOutput | None,
        folder: Path,
    ) -> None:
        """Without `read_output`, the workers write to this process's own output. They run in `folder`."""
        self.uid = str(uuid.uuid4())
        self.status = JobStatus(output_path=output.name)
        self._job = Job(name, self.uid, 1, spec.model_copy(update={"scheduling": Scheduling()}))  # there is no queue
        self._folder = folder
        self._names_speakers = read_output is not None
        self._output = output
        self._status_file = StatusFile(output.folder)
        self._metrics_host = metrics_host
        self._metrics_ports = metrics_ports
        self._on_event = on_event
        self._environment = environment_for(spec)
        self._gpus = machine.visible_gpus() if spec.gpus_per_node else []
        self._changed = asyncio.Event()
        self._hub = Hub(lambda _: self._changed.set())
        self._agents = Agents(folder, self._changed.set, read_output)

    def change(self, **fields: object) -> None:
        """As an edit of the spec on a cluster: `suspend=True` is a planned stop, and ends the run."""
        spec = self._job.spec.model_copy(update=fields)
        self._job = dataclasses.replace(self._job, spec=spec, generation=self._job.generation + 1)
        self._changed.set()

    async def run(self) -> JobStatus:
        """Returns when the job has succeeded, failed or been suspended, and no agent is left."""
        clock = asyncio.create_task(self._hub.keep_time())
        try:
            with socket.create_server(("127.0.0.1", 0)) as listener:
                await self._run_to_rest(listener)
        finally:
            clock.cancel()
            await self._agents.kill_all()
            self._status_file.wait(_LAST_STATUS_SECONDS)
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
            self._status_file.write(self.status.as_text())
        if any(record.failed_starts >= _FAILED_STARTS for record in self.status.pods):
            raise Error(f"the agent does not start: {self.status.message}")
        for event in decision.events:
            self._on_event(event)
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
        init_from = source if source is None or is_uri(source) else str(self._folder / source)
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
        )
        own_gpus = self._gpus[index * spec.gpus_per_node : (index + 1) * spec.gpus_per_node]
        # As in a pod, a node sees only its own GPUs.
        environment = {**self._environment, "CUDA_VISIBLE_DEVICES": ",".join(own_gpus)}
        if len(set(self._gpus)) < len(self._gpus):  # NCCL lets ranks share a GPU only if their hosts seem to differ
            environment["NCCL_HOSTID"] = name
        await self._agents.start(name, index, config, spec.program[1:], environment)
