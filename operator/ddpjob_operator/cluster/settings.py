"""The operator's settings. The Helm chart passes them as JSON, in the variable DDPJOB_OPERATOR_SETTINGS."""

from typing import Any

from pydantic import BaseModel, ConfigDict
from pydantic.alias_generators import to_camel

SETTINGS_VARIABLE = "DDPJOB_OPERATOR_SETTINGS"


class _Values(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, populate_by_name=True, frozen=True)


class JobDefaults(_Values):
    """What a platform team gives every job's pods. A job's own fields come on top."""

    only_with_gpus: bool = False
    runtime_class_name: str = ""
    tolerations: list[dict[str, Any]] = []
    env: dict[str, str | int] = {}
    limits: dict[str, str | int] = {}


class Settings(_Values):
    trainer_image: str
    # Holds the agent, for the init container of pods that run a user's image.
    operator_image: str
    image_pull_policy: str = "IfNotPresent"
    rendezvous_url: str
    rendezvous_port: int = 8080
    # Holds tls.crt, tls.key and ca.crt.
    tls_dir: str = "/tls"
    scrape_annotations: bool = True
    # The cluster gives each pod its user and its fsGroup, and refuses any other.
    open_shift: bool = False
    # The operator's own.
    namespace: str = "ddpjob-system"
    # Where it looks for jobs. None of them: everywhere.
    namespaces: tuple[str, ...] = ()
    requests_per_second: float = 50
    burst: int = 100
    job_defaults: JobDefaults = JobDefaults()
