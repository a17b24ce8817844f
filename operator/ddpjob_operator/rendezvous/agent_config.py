"""Builds the configuration that an agent gets at its start, from the fields of the job's spec that it needs."""

from typing import Any

from ddpjob.wire.protocol import AgentConfig
from ddpjob_operator.lifecycle.situation import Job


def agent_config(job: Job, rendezvous_url: str, output_dir: str, init_from: str | None, **more: Any) -> AgentConfig:
    spec = job.spec
    return AgentConfig(
        job=job.name,
        job_uid=job.uid,
        rendezvous_url=rendezvous_url,
        entry=spec.entry,
        target=spec.program[0],
        workers_per_node=spec.workers,
        gpus_per_node=spec.gpus_per_node,
        warm_start=spec.warm_start,
        output_dir=output_dir,
        init_from=init_from,
        every_seconds=spec.checkpoint.every_seconds,
        every_steps=spec.checkpoint.every_steps,
        keep=spec.checkpoint.keep,
        save_timeout_seconds=spec.checkpoint.save_timeout_seconds,
        framework=spec.framework,
        protect=spec.protect,
        from_step=spec.checkpoint.from_step,
        **more,
    )
